// The terms of group_norm's sums. They join the loads of its reductions.
float op_squared_deviation(float x, float mean) { return (x - mean) * (x - mean); }
float op_times_deviation(float g, float x, float mean) { return g * (x - mean); }
