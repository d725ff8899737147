// What `trace` adds to a shader. Calls of these functions are put into the compiled code, and each thread writes its
// accesses into its own part of a log. Only the chosen workgroups are started, and they believe in the whole grid.
//
// A subgroup's threads make an access together if they come to it by the same calls and in the same turn of each loop.
// So a thread keeps a path: the sum of a random number for each call that it is in, and one for each turn of each loop
// that it is in. Accesses with equal sites and paths are one request, whatever the subgroups of this device are.

layout(binding = 4000) readonly buffer GpulabTracePlan {
  uvec3 gpulab_trace_grid;
  uint gpulab_trace_size;  // of a workgroup
  uint gpulab_trace_chosen[];
};
// For each thread: where its part of the log starts and how long it is; afterwards, its accesses and barriers.
layout(binding = 4001) buffer GpulabTraceThreads { uvec4 gpulab_trace_threads[]; };
// For each access: the site and the accessor's caller, the byte, the path, and the barriers before it.
layout(binding = 4002) writeonly buffer GpulabTraceLog { uvec4 gpulab_trace_log[]; };

uvec3 gpulab_trace_group;
uvec4 gpulab_trace_own;
uint gpulab_trace_path = 0, gpulab_trace_caller = 0;

uint gpulab_trace_here() { return gpulab_trace_path; }
void gpulab_trace_advance(const uint amount) { gpulab_trace_path += amount; }
void gpulab_trace_resume(const uint path) { gpulab_trace_path = path; }
void gpulab_trace_from(const uint caller) { gpulab_trace_caller = caller; }
void gpulab_trace_barrier() { gpulab_trace_own.w++; }

void gpulab_trace_access(const uint site, const uint byte) {
  if (gpulab_trace_own.z < gpulab_trace_own.y)
    gpulab_trace_log[gpulab_trace_own.x + gpulab_trace_own.z] =
        uvec4(site | gpulab_trace_caller << 16, byte, gpulab_trace_path, gpulab_trace_own.w);
  gpulab_trace_own.z++;
}

// A struct or a whole array moves in pieces, each a request of its own.
void gpulab_trace_pieces(const uint site, const uint byte, const uint pieces, const uint width) {
  for (uint piece = 0; piece < pieces; piece++) {
    gpulab_trace_access(site, byte + piece * width);
    gpulab_trace_path++;
  }
  gpulab_trace_path -= pieces;
}

uint gpulab_trace_thread() { return gl_WorkGroupID.x * gpulab_trace_size + gl_LocalInvocationIndex; }

void gpulab_trace_start() {
  uint n = gpulab_trace_chosen[gl_WorkGroupID.x];
  uvec3 grid = gpulab_trace_grid;
  gpulab_trace_group = uvec3(n % grid.x, n / grid.x % grid.y, n / grid.x / grid.y);
  gpulab_trace_own = gpulab_trace_threads[gpulab_trace_thread()];
  // The compiler drops functions that nothing calls, so this seems to call them.
  if (gpulab_trace_size > 0) return;
  gpulab_trace_advance(0u);
  gpulab_trace_resume(gpulab_trace_here());
  gpulab_trace_from(0u);
  gpulab_trace_barrier();
  gpulab_trace_pieces(0u, 0u, 1u, 0u);
}

void gpulab_trace_finish() { gpulab_trace_threads[gpulab_trace_thread()] = gpulab_trace_own; }

#define gl_WorkGroupID gpulab_trace_group
#define gl_NumWorkGroups gpulab_trace_grid
#define gl_GlobalInvocationID (gpulab_trace_group * gl_WorkGroupSize + gl_LocalInvocationID)
#define main gpulab_traced
