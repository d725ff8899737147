// Pooling over blocks of 2 x 2. A `quad_` function sees a whole block, and its result is stored once for the four.

vec4 op_quad_mean(vec4 x) { return vec4(((x.x + x.y) + (x.z + x.w)) / 4); }

vec4 op_quad_max(vec4 x) {
  return vec4(any(EACH1(bvec4, is_nan, x)) ? NAN : max(max(x.x, x.y), max(x.z, x.w)));
}

// Where the maximum was. As in PyTorch, that is the first of equal values, or the last NaN.
ivec4 op_quad_winner(vec4 x, vec4 largest, ivec4 at) {
  if (is_nan(largest.x)) return is_nan(x.w) ? at.wwww : is_nan(x.z) ? at.zzzz : is_nan(x.y) ? at.yyyy : at.xxxx;
  return x.x == largest.x ? at.xxxx : x.y == largest.x ? at.yyyy : x.z == largest.x ? at.zzzz : at.wwww;
}

float op_to_winner(float g, int winner, int at) { return at == winner ? g : 0; }
