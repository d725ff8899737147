// The device's fault word: which op failed first, on what value, against what bound. While it is set the optimisers
// leave the weights alone, and the host raises an error at its next read.
constant int fault_site;
inout raw int fault[4];

// Only the first fault is kept.
void report_fault(int first_detail, int second_detail) {
  if (atomicCompSwap(data_fault[0], 0, fault_site) != 0) return;
  data_fault[1] = first_detail;
  data_fault[2] = second_detail;
}

// Whether 0 <= index < bound. If not, the fault is recorded.
bool check_index(int index, uint bound) {
  if (uint(index) < bound) return true;
  report_fault(index, int(bound));
  return false;
}
