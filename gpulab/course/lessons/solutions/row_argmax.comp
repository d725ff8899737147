// best[r] = the first column of row r's maximum. The tree joins pairs of a value and its column.
#define THREADS 128
layout(local_size_x = THREADS) in;
input float x[rows][d];
output int best[rows];
groups rows;
shared float values[THREADS];
shared uint columns[THREADS];

void main() {
  uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;

  float top = -INFINITY;  // a thread with no column loses to all others
  uint place = t;
  for (uint c = t; c < d; c += THREADS) {
    float value = x(r, c);
    if (value > top) {  // not >=, so the first of equals stays
      top = value;
      place = c;
    }
  }
  values[t] = top;
  columns[t] = place;

  for (uint gap = THREADS / 2; gap > 0; gap /= 2) {
    barrier();
    if (t < gap) {
      float rival = values[t + gap];
      uint rival_place = columns[t + gap];
      // A higher thread may hold an earlier column, so a tie is settled by the columns.
      if (rival > top || (rival == top && rival_place < place)) {
        values[t] = top = rival;
        columns[t] = place = rival_place;
      }
    }
  }
  if (t == 0) best[r] = int(place);
}
