// The operands of the delta rule that belong to the key channels. `heads` counts the key heads of the whole batch.
constant uint heads, tokens, keys;
constant float scale;
input reused float q[heads][tokens][keys];
input reused float k[heads][tokens][keys];
input reused float g[heads][tokens][keys];
input reused float b[heads][tokens][keys];

// Four channels of one token. A step erases what the state holds under `erase` = b * k.
struct Token { vec4 query, key, erase, decay; };

// Past either end lies a token that changes nothing.
Token load_token(uint head, uint t, uint channel) {
  uint row = min(t, tokens - 1), first = channel < keys ? channel : 0;  // no branch, so that loads can start early
  bvec4 real = bvec4(t < tokens && channel < keys);
  vec4 query = mix(vec4(0), load4_q(head, row, first), real), key = mix(vec4(0), load4_k(head, row, first), real);
  vec4 gate = mix(vec4(0), load4_b(head, row, first), real), log_decay = mix(vec4(0), load4_g(head, row, first), real);
  return Token(scale * query, key, gate * key, exp(log_decay));
}
