// y = x / (1 + |x|), with a thread for each element.
input float x[n];
output float y[n];

float value = x[i];  // read once, used twice
y[i] = value / (1 + abs(value));
