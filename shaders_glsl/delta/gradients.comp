// The gradients of q, k, b and g. Once both scans have run, chunks and channels are independent.
//
// Matmuls have already summed over the value columns, with S on entry to the chunk and dS on leaving it:
//
//   pairs_q = dO R^T    pairs_e = dR R^T    state_q = dO S^T    state_e = dR S^T    state_k = R dS^T    kept = S . dS
//
// With e = b k, and D(i, j) the product of the decays after token j up to token i:
//
//   dq_i  = D(i, entry) state_q_i + sum over j <= i of pairs_q[i][j] D(i, j) k_j
//   -de_i = D(i, entry) state_e_i + sum over j < i of pairs_e[i][j] D(i, j) k_j
//   dk_j  = D(last, j) state_k_j + sum over i of (pairs_q[i][j] q_i - pairs_e[i][j] e_i) D(i, j) + b_j de_j
//
// dg_t is the sum of all the paths from a write to a later read that token t's decay lies on. From one token to the
// next, it gains those that start there, k dk, and loses those that end there, q dq + e de. The pair (i, i) meets no
// decay and is kept out of both: its rounding would drown the tiny gradient of a strong decay.
//
// A workgroup owns a chunk and LANES vec4s of channels; a thread owns BLOCK tokens of one vec4.
layout(local_size_x = LANES, local_size_y = CHUNK / BLOCK) in;

#include "delta/tokens.glsl"

constant uint chunks;
input reused float pairs_q[heads][chunks*CHUNK][CHUNK];
input reused float pairs_e[heads][chunks*CHUNK][CHUNK];
input float state_q[heads][chunks*CHUNK][keys];
input float state_e[heads][chunks*CHUNK][keys];
input float state_k[heads][chunks*CHUNK][keys];
input float kept[heads][chunks][keys];
output float dq[heads][tokens][keys];
output float dk[heads][tokens][keys];
output float dg[heads][tokens][keys];
output float db[heads][tokens][keys];

#define FOR_EACH(i, count) UNROLLED for (uint i = 0; i < (count); i++)

shared vec4 entering[CHUNK / BLOCK][LANES], changing[CHUNK / BLOCK][LANES];

uint head, channel, start, own;  // the chunk's first token, and the place in it of the thread's
bool spare;                      // past the last channel: it stores nothing, but must reach the barrier
// A value for each of the thread's tokens. Where registers are few, these lie in shared memory.
#if FEW_REGISTERS
struct Rows { vec4 change_[BLOCK], key_gradient_[BLOCK], by_q_[BLOCK], by_e_[BLOCK], decayed_[BLOCK], padding; };
shared Rows rows[LANES * CHUNK / BLOCK];
#define change rows[thread].change_
#define key_gradient rows[thread].key_gradient_
#define by_q rows[thread].by_q_
#define by_e rows[thread].by_e_
#define by_k by_q
#define decayed rows[thread].decayed_
#else
vec4 change[BLOCK], key_gradient[BLOCK], by_q[BLOCK], by_e[BLOCK], by_k[BLOCK], decayed[BLOCK];
#endif

Token token_at(uint place) { return load_token(head, start + place, channel); }

// Gradients of the thread's tokens as readers of what came before. Returns the decay of the chunk up to their end.
vec4 as_readers(out vec4 from_entry) {
  vec4 between = vec4(1);
  FOR_EACH(i, BLOCK) by_q[i] = by_e[i] = vec4(0);
  // Earlier keys are decayed to where the thread's tokens begin, nearest first.
  [[dont_unroll]] for (uint end = own; end > 0; end -= 4) {
    mat4 keys_here;
    OVER_REGISTERS for (uint n = 0; n < 4; n++) {
      Token token = token_at(end - 1 - n);
      keys_here[3 - n] = token.key * between;
      between *= token.decay;
    }
    FOR_EACH(i, BLOCK) {
      vec4 with_q = load4_pairs_q(head, start + own + i, end - 4), with_e = load4_pairs_e(head, start + own + i, end - 4);
      OVER_REGISTERS for (uint n = 0; n < 4; n++)
        by_q[i] += with_q[n] * keys_here[n], by_e[i] += with_e[n] * keys_here[n];
    }
  }

  vec4 within = vec4(1);
  from_entry = vec4(0);
  FOR_EACH(i, BLOCK) {
    uint t = start + own + i;
    Token token = token_at(own + i);
    decayed[i] = token.key, within *= token.decay;
    vec4 q_part = between * within * load4_state_q(head, t, channel);
    vec4 e_part = between * within * load4_state_e(head, t, channel);
    from_entry += token.query * q_part - token.erase * e_part;
    q_part += within * by_q[i], e_part += within * by_e[i];
    FOR_EACH(j, BLOCK) if (j < i) {
      decayed[j] *= token.decay;
      q_part += load4_pairs_q(head, t, own + j / 4 * 4)[j % 4] * decayed[j];
      e_part += load4_pairs_e(head, t, own + j / 4 * 4)[j % 4] * decayed[j];
    }
    change[i] = token.erase * e_part - token.query * q_part;
    float itself = load4_pairs_q(head, t, own + i / 4 * 4)[i % 4];
    key_gradient[i] = itself * token.query - load4_b(head, min(t, tokens - 1), channel) * e_part;
    by_q[i] = scale * (q_part + itself * token.key), by_e[i] = -token.key * e_part;
  }
  FOR_EACH(i, BLOCK) if (start + own + i < tokens && !spare) {
    store4_dq(head, start + own + i, channel, by_q[i]);
    store4_db(head, start + own + i, channel, by_e[i]);
  }
  return between * within;
}

// Adds what the token at `place` read of what the thread's token j wrote.
void add_reads(inout vec4 sum, uint j, uint place, vec4 query, vec4 erase) {
  sum += load4_pairs_q(head, start + place, own + j / 4 * 4)[j % 4] * query;
  sum -= load4_pairs_e(head, start + place, own + j / 4 * 4)[j % 4] * erase;
}

// Gradients of the thread's tokens as writers. Returns the decay of the rest of the chunk.
vec4 as_writers() {
  vec4 between = vec4(1);
  FOR_EACH(j, BLOCK) by_k[j] = vec4(0);
  [[dont_unroll]] for (uint first = own + BLOCK; first < CHUNK; first += 4)
    FOR_EACH(n, 4) {
      Token token = token_at(first + n);
      between *= token.decay;
      FOR_EACH(j, BLOCK) add_reads(by_k[j], j, first + n, token.query * between, token.erase * between);
    }

  // Horner's rule carries each sum back through the thread's own tokens.
  FOR_EACH(j, BLOCK) by_k[j] += between * load4_state_k(head, start + own + j, channel);
  FOR_EACH(n, BLOCK) {
    uint i = BLOCK - 1 - n;
    Token token = token_at(own + i);
    change[i] += token.key * by_k[i];
    key_gradient[i] += by_k[i];
    FOR_EACH(j, BLOCK) if (j < i) {
      add_reads(by_k[j], j, own + i, token.query, token.erase);
      by_k[j] *= token.decay;
    }
  }
  return between;
}

void main() {
  uint lane = thread % LANES, block = thread / LANES, wanted = 4 * (workgroup.x * LANES + lane);
  head = workgroup.z, start = workgroup.y * CHUNK, own = block * BLOCK;
  spare = wanted >= keys, channel = spare ? 0 : wanted;

  vec4 from_entry, total = as_readers(from_entry), changed = vec4(0);
  total *= as_writers();
  FOR_EACH(i, BLOCK) changed += change[i];
  entering[block][lane] = from_entry, changing[block][lane] = changed;
  barrier();

  vec4 gradient = total * load4_kept(head, workgroup.y, channel);
  UNROLLED for (uint other = 0; other < CHUNK / BLOCK; other++)
    gradient += entering[other][lane] + (other < block ? changing[other][lane] : vec4(0));
  FOR_EACH(i, BLOCK) {
    if (start + own + i < tokens && !spare) {
      store4_dg(head, start + own + i, channel, gradient);
      store4_dk(head, start + own + i, channel, key_gradient[i]);
    }
    gradient += change[i];
  }
}
