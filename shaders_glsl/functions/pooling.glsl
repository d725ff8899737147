// Pooling over blocks of 2 x 2. A function of a vec4 sees a whole block, and its result is stored once for the four.

vec4 op_block_mean(vec4 x) { return vec4(((x.x + x.y) + (x.z + x.w)) / 4); }

// As in PyTorch, the first of equal values wins, and NaN wins over everything.
bool beats(float later, float earlier) { return any(bvec2(later > earlier, is_nan(later))); }
float better(float earlier, float later) { return mix(earlier, later, beats(later, earlier)); }

#pragma op selects
vec4 op_block_max(vec4 x) { return vec4(better(better(x.x, x.y), better(x.z, x.w))); }

// Where the maximum was. It takes the maximum only so that it is fused into the dispatch that makes that.
ivec4 op_block_winner(vec4 x, vec4 largest, ivec4 at) {
  ivec2 halves = mix(at.xz, at.yw, bvec2(beats(x.y, x.x), beats(x.w, x.z)));
  return ivec4(mix(halves.x, halves.y, beats(better(x.z, x.w), better(x.x, x.y))));
}

#pragma op selects
float op_to_winner(float g, int winner, int at) { return mix(0.0, g, at == winner); }
