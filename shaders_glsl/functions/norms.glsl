// One row's term in the gradient of a norm's weight.
float op_norm_weight_grad(float g, float x, float mean, float rstd) { return g * ((x - mean) * rstd); }
