// The element-wise parts of batch_norm. Everything but x is one number for each channel.

// The mean goes first, so that a large offset costs no accuracy.
float op_standardise(float x, float mean, float scale, float shift) { return (x - mean) * scale + shift; }

// A running average moves `rate` of the way to the batch's value.
float op_move_towards(float average, float value, float rate) { return (1 - rate) * average + rate * value; }
