// What the shaders of a recurrent layer share. Forward or BACKWARD, a time step has one form:
//
//   sums = carried[before] . weights          carried[after] = cell(sums, the step's own inputs)
//
// Forward carries the hidden state, and backward the gates' gradients. `carried` has one slot more than there are
// times, so the weights' gradients are single GEMMs over all steps afterwards. An LSTM's four GATES (i, f, g, o)
// lie together for each unit, so that one vec4 is all a cell needs. A GRU fills the four places too, because its
// candidate keeps the input's part and the hidden state's part apart. A plain RNN has one gate.

constant uint times, slots, samples, units;
constant pushed uint first_step;  // of this dispatch; pushed, so that all steps share a pipeline

// Time t lies between the slots t and t + 1.
uint time_of(uint step) { return DESCENDING != 0 ? times - 1 - step : step; }
uint slot_before(uint step) { return time_of(step) + DESCENDING; }
uint slot_after(uint step) { return time_of(step) + 1 - DESCENDING; }

// What one unit carries, and its part of the GEMM's result.
#if GATES == 4 && BACKWARD
#define Carried vec4
#define CARRIED_PER_UNIT 4
#else
#define Carried float
#define CARRIED_PER_UNIT 1
#endif
#if GATES == 4 && !BACKWARD
#define Sums vec4
#define SUMS_PER_UNIT 4
#else
#define Sums float
#define SUMS_PER_UNIT 1
#endif

// The including shader stores what a unit carries, in one sample's row of carried[after].
void carry(uint step, uint row, uint unit, Carried value);

// Each pass defines `state_before`, the number that a gated unit keeps to itself; `load_inputs`, for what else a cell
// needs; and `run_cell`, the cell itself.
#if BACKWARD
#include "recurrent/backward.glsl"
#else
#include "recurrent/forward.glsl"
#endif
