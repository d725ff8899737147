// What `check` adds to a kernel. Calls of these functions are put into the compiled code: before every index, every
// access to shared memory or a written buffer, and every barrier. A site is the number of one such place.
//
// Two accesses to one cell race if they come from different threads, with no barrier between them, and are not both
// reads or both atomic. So each cell has a shadow: for each kind of access, the highest and the lowest thread that made
// one since the last barrier, each with its site. A thread leaves its own mark and then looks for another's, so
// whichever comes second sees the first. The verdict does not depend on the order in which the device runs them.
#if GPULAB_BY_SUBGROUP
#extension GL_KHR_shader_subgroup_basic : require
#endif

// A row of 10 words a site: stray indices, the lowest of them (inverted), the array's length; races, and of the first
// one the cell, the thread, the other thread and its site; reads of cells that nobody wrote, the lowest (inverted).
layout(binding = 4000) coherent buffer GpulabFindings { uint gpulab_findings[]; };
// 6 words a cell: for reads, writes and atomics, the marks of the highest thread and of the lowest (inverted).
layout(binding = 4001) coherent buffer GpulabShadow { uint gpulab_shadow[]; };
// For each thread of the first workgroups, how often it came to each stop: a barrier, or a call or return near one.
layout(binding = 4002) buffer GpulabArrivals { uint gpulab_arrivals[]; };

uint gpulab_barriers = 0;

uint gpulab_workgroup() {
  return gl_WorkGroupID.x + gl_NumWorkGroups.x * (gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z);
}

void gpulab_index(const uint site, const uint index, const uint count) {
  if (index < count) return;
  atomicAdd(gpulab_findings[10 * site], 1u);
  atomicMax(gpulab_findings[10 * site + 1], ~index);
  atomicMax(gpulab_findings[10 * site + 2], count);
}

void gpulab_arrive(const uint stop, const uint stops, const uint threads) {
  if (gpulab_workgroup() >= uint(gpulab_arrivals.length()) / (threads * stops)) return;
  gpulab_arrivals[(gpulab_workgroup() * threads + gl_LocalInvocationIndex) * stops + stop]++;
}

void gpulab_barrier() { gpulab_barriers++; }

// A mark holds, from its high bits down, an era, a thread and a site. `bits` are the widths of those last two.
// Returns a thread other than `who` that has a mark of this era, and its site; or site 0.
uvec2 gpulab_rival(const uint at, const uint era, const uint who, const uvec2 bits) {
  uint last = (1u << bits.x) - 1;
  uvec2 marks = uvec2(atomicOr(gpulab_shadow[at], 0u), atomicOr(gpulab_shadow[at + 1], 0u));
  uvec2 eras = marks >> bits.x + bits.y, sites = marks & (1u << bits.y) - 1;
  uint highest = marks.x >> bits.y & last, lowest = ~marks.y >> bits.y & last;
  if (eras.y == era && lowest != who) return uvec2(lowest, sites.y);
  return eras.x == era && highest != who ? uvec2(highest, sites.x) : uvec2(0);
}

// The kinds are 0 for a read, 1 for a write and 2 for an atomic.
void gpulab_mark(const uint site, const uint kind, const uint cell, const uint at, const uint era, const uint who,
                 const uvec2 bits) {
  uint mark = (era << bits.x | who) << bits.y | site;
  atomicMax(gpulab_shadow[at + 2 * kind], mark);
  atomicMax(gpulab_shadow[at + 2 * kind + 1], mark ^ (1u << bits.x) - 1 << bits.y);
  // A CPU's atomics are in order anyway, and old lavapipe takes this for a barrier() that only some threads reach.
#if !GPULAB_ON_A_CPU
  memoryBarrierBuffer();
#endif
  uvec2 rival = gpulab_rival(at + 2, era, who, bits);
  if (rival.y == 0 && kind != 0) rival = gpulab_rival(at, era, who, bits);
  if (rival.y == 0 && kind != 2) rival = gpulab_rival(at + 4, era, who, bits);
  if (rival.y == 0) return;
  if (atomicExchange(gpulab_findings[10 * site + 3], 1u) != 0) return;
  gpulab_findings[10 * site + 4] = cell;
  gpulab_findings[10 * site + 5] = who;
  gpulab_findings[10 * site + 6] = rival.x;
  gpulab_findings[10 * site + 7] = rival.y;
}

// An array of `size` cells in shared memory, whose shadows start at `base` for each of the first `groups` workgroups.
// An access covers `count` cells from `first` on. Watching ends when a mark can no longer hold the era.
void gpulab_shared(const uint site, const uint first, const uint count, const uint kind, const uint base,
                   const uint size, const uint groups, const uint thread_bits, const uint site_bits) {
#if GPULAB_BY_SUBGROUP
  uint who = gl_SubgroupID;  // the shader orders a subgroup's threads itself
#else
  uint who = gl_LocalInvocationIndex;
#endif
  uint era = gpulab_barriers + 1;
  uint end = gpulab_workgroup() < groups && era >> 32 - thread_bits - site_bits == 0 ? min(first + count, size) : 0u;
  for (uint cell = first; cell < end; cell++) {
    uint at = 6 * (base + gpulab_workgroup() * size + cell);
    if (kind != 1 && atomicOr(gpulab_shadow[at + 2], 0u) == 0) {
      atomicAdd(gpulab_findings[10 * site + 8], 1u);
      atomicMax(gpulab_findings[10 * site + 9], ~cell);
    }
    gpulab_mark(site, kind, cell, at, era, who, uvec2(thread_bits, site_bits));
  }
}

// The first `size` cells of a buffer. With `threads` 1 a whole workgroup counts as one, since it may use barriers.
void gpulab_buffer(const uint site, const uint first, const uint count, const uint kind, const uint base,
                   const uint size, const uint threads, const uint thread_bits, const uint site_bits) {
  uint who = gpulab_workgroup() * threads + gl_LocalInvocationIndex % threads;
  uint end = who >> thread_bits == 0 ? min(first + count, size) : 0u;
  for (uint cell = first; cell < end; cell++)
    gpulab_mark(site, kind, cell, 6 * (base + cell), 1u, who, uvec2(thread_bits, site_bits));
}

// The compiler drops functions that nothing calls, so this seems to call them. There is always a row of findings.
void gpulab_start() {
  if (gpulab_findings.length() > 0) return;
  gpulab_index(0u, 0u, 0u);
  gpulab_arrive(0u, 1u, 1u);
  gpulab_barrier();
  gpulab_shared(0u, 0u, 0u, 0u, 0u, 0u, 0u, 1u, 1u);
  gpulab_buffer(0u, 0u, 0u, 0u, 0u, 0u, 1u, 1u, 1u);
}
