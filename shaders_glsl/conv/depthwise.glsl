// What the depthwise shaders share. Each channel has a filter of its own, and images lie as [image, y, x, channel], so
// a thread works on a vec4 of channels. It takes a run of RUN pixels of one line, whose windows overlap.
constant uint images, channels, height, width, out_height, out_width;
input reused float x[images][height][width][channels];

struct Run { uint image, y, x; };  // its first pixel

Run run_of(uint n) {
  uint runs = ceil_div(out_width, RUN);
  return Run(n / runs / out_height, n / runs % out_height, n % runs * RUN);
}

// The address is clamped, and the bounds check comes after the load. Loads that no branch separates are in flight
// together, and the compiler merges those that overlapping windows have in common.
vec4 padded(uint image, uint y, uint x, uint channel) {
  vec4 values = load4_x(image, min(y, height - 1), min(x, width - 1), channel);
  return mix(vec4(0), values, bvec4(all(lessThan(uvec2(y, x), uvec2(height, width)))));
}
