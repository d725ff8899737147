// What `check` adds to a kernel. Calls of these functions are put into the compiled code: before every index, every
// access to shared memory or a written buffer, and every barrier. A site is the number of one such place.
//
// Two accesses to one cell race if they come from different threads, with no barrier between them, and are not both
// reads or both atomic. So each cell has a shadow: for each kind of access, the highest and the lowest thread that made
// one since the last barrier. A thread leaves its own mark and then looks for another's, so whichever comes second sees
// the first. The verdict does not depend on the order in which the device happens to run them.
#if GPULAB_BY_SUBGROUP
#extension GL_KHR_shader_subgroup_basic : require
#endif

// A row of 8 words a site: stray indices, the lowest of them (inverted), the array's length; races, the other site,
// the lowest cell (inverted); reads of cells that nobody wrote, the lowest of those (inverted).
layout(binding = 4000) coherent buffer GpulabFindings { uint gpulab_findings[]; };
// 9 words a cell: for reads, writes and atomics, the highest thread, the lowest (inverted) and the last site.
layout(binding = 4001) coherent buffer GpulabShadow { uint gpulab_shadow[]; };
// 2 words a workgroup: arrivals at barriers, and the most barriers that any thread passed.
layout(binding = 4002) coherent buffer GpulabArrivals { uint gpulab_arrivals[]; };

uint gpulab_barriers = 0;

uint gpulab_workgroup() {
  return gl_WorkGroupID.x + gl_NumWorkGroups.x * (gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z);
}

void gpulab_index(const uint site, const uint index, const uint count) {
  if (index < count) return;
  atomicAdd(gpulab_findings[8 * site], 1u);
  atomicMax(gpulab_findings[8 * site + 1], ~index);
  atomicMax(gpulab_findings[8 * site + 2], count);
}

void gpulab_barrier() {
  gpulab_barriers++;
  uint at = 2 * gpulab_workgroup();
  if (at >= uint(gpulab_arrivals.length())) return;
  atomicAdd(gpulab_arrivals[at], 1u);
  atomicMax(gpulab_arrivals[at + 1], gpulab_barriers);
}

// A mark is `era` in the high bits and a thread in those of `mask`. Returns the site of another thread's mark, or 0.
uint gpulab_rival(const uint at, const uint era, const uint mask, const uint who) {
  uint high = atomicOr(gpulab_shadow[at], 0u), low = atomicOr(gpulab_shadow[at + 1], 0u);
  bool found = ((high & ~mask) == era && high != (era | who)) || ((low & ~mask) == era && low != (era | mask - who));
  return found ? max(atomicOr(gpulab_shadow[at + 2], 0u), 1u) : 0u;
}

// The kinds are 0 for a read, 1 for a write and 2 for an atomic.
void gpulab_mark(const uint site, const uint kind, const uint cell, const uint at, const uint era, const uint mask,
                 const uint who) {
  atomicExchange(gpulab_shadow[at + 3 * kind + 2], site);
  atomicMax(gpulab_shadow[at + 3 * kind], era | who);
  atomicMax(gpulab_shadow[at + 3 * kind + 1], era | mask - who);
  // A CPU's atomics are in order anyway, and old lavapipe takes this for a barrier() that only some threads reach.
#if !GPULAB_ON_A_CPU
  memoryBarrierBuffer();
#endif
  uint rival = gpulab_rival(at + 3, era, mask, who);
  if (kind != 0) rival = max(rival, gpulab_rival(at, era, mask, who));
  if (kind != 2) rival = max(rival, gpulab_rival(at + 6, era, mask, who));
  if (rival == 0) return;
  atomicAdd(gpulab_findings[8 * site + 3], 1u);
  atomicMax(gpulab_findings[8 * site + 4], rival);
  atomicMax(gpulab_findings[8 * site + 5], ~cell);
}

// An array of `size` cells in shared memory, whose shadows start at `base` for each of the first `groups` workgroups.
// An access covers `count` cells from `first` on.
void gpulab_shared(const uint site, const uint first, const uint count, const uint kind, const uint base,
                   const uint size, const uint groups) {
#if GPULAB_BY_SUBGROUP
  uint who = gl_SubgroupID;  // the shader orders a subgroup's threads itself
#else
  uint who = gl_LocalInvocationIndex;
#endif
  uint end = gpulab_workgroup() < groups && gpulab_barriers < 1u << 20 ? min(first + count, size) : 0u;
  for (uint cell = first; cell < end; cell++) {
    uint at = 9 * (base + gpulab_workgroup() * size + cell);
    if (kind != 1 && atomicOr(gpulab_shadow[at + 3], 0u) == 0) {
      atomicAdd(gpulab_findings[8 * site + 6], 1u);
      atomicMax(gpulab_findings[8 * site + 7], ~cell);
    }
    gpulab_mark(site, kind, cell, at, gpulab_barriers + 1 << 11, 0x7FFu, who);
  }
}

// The first `size` cells of a buffer. With `threads` 1 a whole workgroup counts as one, since it may use barriers.
void gpulab_buffer(const uint site, const uint first, const uint count, const uint kind, const uint base,
                   const uint size, const uint threads) {
  uint who = gpulab_workgroup() * threads + gl_LocalInvocationIndex % threads;
  for (uint cell = first; cell < min(first + count, size); cell++)
    gpulab_mark(site, kind, cell, 9 * (base + cell), 0x80000000u, 0x7FFFFFFFu, who & 0x7FFFFFFFu);
}

// The compiler drops functions that nothing calls, so this seems to call them. There is always a row of findings.
void gpulab_start() {
  if (gpulab_findings.length() > 0) return;
  gpulab_index(0u, 0u, 0u);
  gpulab_barrier();
  gpulab_shared(0u, 0u, 0u, 0u, 0u, 0u, 0u);
  gpulab_buffer(0u, 0u, 0u, 0u, 0u, 0u, 1u);
}
