// The device's fault word: which op failed first, on what value, against what bound. While it is set the optimisers
// leave the weights alone, and the host raises an error at its next read.
constant int fault_site;
inout raw int fault[4];

// Whether 0 <= index < bound. If not, the fault is recorded.
bool check_index(int index, uint bound) {
  if (uint(index) < bound) return true;
  if (atomicCompSwap(data_fault[0], 0, fault_site) == 0) {
    data_fault[1] = index;
    data_fault[2] = int(bound);
  }
  return false;
}
