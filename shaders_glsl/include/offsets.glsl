// Turns the lengths of RUNS runs into the offsets at which they start when laid end to end: an exclusive prefix sum
// in shared memory. The last offset is the total.
shared uint offsets[RUNS + 1], running_totals[THREADS];

// All threads call it, once they have written the lengths into `offsets`. Each takes a few neighbouring runs.
void lengths_to_offsets() {
  const uint EACH = (RUNS + THREADS - 1) / THREADS;
  uint first = thread * EACH, end = min(first + EACH, RUNS), own = 0;
  barrier();
  for (uint run = first; run < end; run++) own += offsets[run];
  uint total = own;  // after the step for `gap`, of this thread and the 2 * gap - 1 before it
  [[unroll]] for (uint gap = 1; gap * EACH < RUNS; gap *= 2) {
    running_totals[thread] = total;
    barrier();
    if (thread >= gap) total += running_totals[thread - gap];
    barrier();
  }
  if (first < end && end == RUNS) offsets[RUNS] = total;
  total -= own;
  for (uint run = first; run < end; run++) {
    uint run_length = offsets[run];
    offsets[run] = total;
    total += run_length;
  }
  barrier();
}
