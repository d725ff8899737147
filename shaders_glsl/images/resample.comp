// A sparse linear map along each of two axes, such as an interpolation or its gradient:
//
//   y[n, row, column, c] = sum over the taps i and j of  weights_h[i, row] weights_w[j, column]
//                                                        x[n, sources_h[i, row], sources_w[j, column], c]
//
// c counts what lies behind those axes in memory: INNER channels if they come last, and else nothing. One thread makes
// four neighbours of a line, which is (column, c). A tap of weight zero is padding, and lets no NaN through.
layout(local_size_x = THREADS) in;

constant uint outer, height, line, out_height, out_width, out_line;
input reused float x[outer][height][line];
input reused int sources_h[TAPS_H][out_height];
input reused float weights_h[TAPS_H][out_height];
input reused int sources_w[TAPS_W][out_width];
input reused float weights_w[TAPS_W][out_width];
output float y[outer][out_height][out_line];

#if TAPS_H * TAPS_W <= 36
#define TAP_LOOP UNROLLED
#else
#define TAP_LOOP
#endif

vec4 weighted(vec4 weights, vec4 values) { return mix(weights * values, vec4(0), equal(weights, vec4(0))); }

void main() {
  uint vectors = ceil_div(out_line, 4), index = workgroup.x * THREADS + thread;
  uint first = index % vectors * 4, row = index / vectors % out_height, n = index / vectors / out_height;
  if (n >= outer) return;
  uvec4 places = min(first + uvec4(0, 1, 2, 3), out_line - 1), columns = places / INNER;
  vec4 total = vec4(0);
  TAP_LOOP for (uint j = 0; j < TAPS_W; j++) {
    uvec4 from;
    vec4 weights;
    if (INNER % 4 == 0) {  // four channels of one pixel
      from = uvec4(load_sources_w(j, columns.x)), weights = vec4(load_weights_w(j, columns.x));
    } else if (INNER == 1 && out_width % 4 == 0) {  // four pixels
      from = load4_sources_w(j, first), weights = load4_weights_w(j, first);
    } else {
      [[unroll]] for (uint e = 0; e < 4; e++)
        from[e] = load_sources_w(j, columns[e]), weights[e] = load_weights_w(j, columns[e]);
    }
    from = from * INNER + places % INNER;
    TAP_LOOP for (uint i = 0; i < TAPS_H; i++) {
      uint source = load_sources_h(i, row);
      vec4 values;
      if (INNER % 4 == 0) values = load4_x(n, source, from.x);
      else [[unroll]] for (uint e = 0; e < 4; e++) values[e] = load_x(n, source, from[e]);
      total += weighted(weights * load_weights_h(i, row), values);
    }
  }
  store4_y(n, row, first, total);
}
