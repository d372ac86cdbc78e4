// How blocks that share distributions combine what they found.

// Rows of summaries in shared memory, with a column for each distribution. All of a block's threads make each call.
template <class Found> struct Table {
  static constexpr int FAN_IN = 8;
  Found* entries;

  // The gaps keep threads whose entries are a pack apart in different banks.
  DEVICE Found& operator[](unsigned at) const { return entries[at + at / 16]; }

  // Leaves in the first row what all rows found.
  DEVICE void fold(int rows, int columns) const {
    for (int kept; __syncthreads(), rows > 1; rows = kept) {
      kept = (rows + FAN_IN - 1) / FAN_IN;
      for (int at = threadIdx.x; at < kept * columns; at += blockDim.x) {
        Found some[FAN_IN];
        UNROLL for (int i = 0; i < FAN_IN; ++i) {
          const int from = at + i * kept * columns;
          some[i] = from < rows * columns ? (*this)[from] : Found::empty();
        }
        (*this)[at] = Found::merged(some);
      }
    }
  }
};

// A team's blocks trade summaries through global memory. A cooperative launch keeps them all running.
//
// Each 8-byte word carries 4 bytes of a summary and the number of the round, so one store publishes it with no
// fence. Rounds alternate between two sets of mailboxes: a block can be at most one round ahead of its team.
// Round numbers go on from one launch to the next, so nothing has to be reset before a replay.
struct Team {
  using Word = unsigned long long;
  static constexpr int HEADER_WORDS = 16;
  struct Header {
    unsigned first_round, blocks_done;
  };
  Header* header;
  int part, parts, width;
  unsigned round;

  // A mailbox has room for `width` summaries. Each part has one, and the team has one more for its results.
  DEVICE Team(Word* memory, int size, int width)
      : header(reinterpret_cast<Header*>(memory)), part(blockIdx.x % size), parts(size), width(width) {
    round = trades() ? header->first_round : 0;
  }
  DEVICE bool trades() const { return parts > 1 && width > 0; }

  // The last block to leave moves the numbers past any that this launch may have used.
  DEVICE void leave(unsigned most_rounds) {
    __syncthreads();
    if (!trades() || threadIdx.x) return;
    if (atomicInc(&header->blocks_done, gridDim.x - 1) == gridDim.x - 1) header->first_round += most_rounds;
  }

  template <class S> union Letter {
    static constexpr int WORDS = sizeof(S) / 4;
    S whole;
    unsigned word[WORDS];
  };

  template <class S> DEVICE volatile Word* mailbox(int sender, int column) const {
    const unsigned box = (blockIdx.x / parts * 2 + round % 2) * (parts + 1) + sender;
    return reinterpret_cast<Word*>(header) + HEADER_WORDS + box * width * Letter<S>::WORDS + column;
  }

  template <class S> DEVICE void send(int sender, int column, S summary) const {
    const Letter<S> letter = {summary};
    volatile Word* to = mailbox<S>(sender, column);
    UNROLL for (int w = 0; w < letter.WORDS; ++w) to[w * width] = Word(round) << 32 | letter.word[w];
  }

  // Merges the letters of up to COUNT senders that are `apart`, and waits for them all at once.
  template <int COUNT, class S> DEVICE S receive(int first, int apart, int end, int column) const {
    S some[COUNT];
    for (bool complete = false; !complete;) {
      Word words[COUNT][Letter<S>::WORDS];
      UNROLL for (int i = 0; i < COUNT; ++i) {
        const Letter<S> nothing = {S::empty()};
        volatile Word* from = mailbox<S>(first + i * apart, column);
        UNROLL for (int w = 0; w < nothing.WORDS; ++w)
            words[i][w] = first + i * apart < end ? from[w * width] : Word(round) << 32 | nothing.word[w];
      }
      complete = true;
      UNROLL for (int i = 0; i < COUNT; ++i) {
        Letter<S> letter;
        UNROLL for (int w = 0; w < letter.WORDS; ++w)
            letter.word[w] = unsigned(words[i][w]), complete &= unsigned(words[i][w] >> 32) == round;
        some[i] = letter.whole;
      }
    }
    return S::merged(some);
  }

  // For a table's first row. In a small team every block reads all letters. In a large one each merges a few columns,
  // and posts them for all.
  template <class S> DEVICE void merge(Table<S> table, int columns) {
    constexpr int AT_ONCE = 4;
    if (!trades()) return;
    ++round;
    for (int column = threadIdx.x; column < columns; column += blockDim.x) send(part, column, table[column]);
    const bool small = parts * columns <= 8 * blockDim.x;
    const int share = small ? columns : (columns + parts - 1) / parts, first = small ? 0 : part * share;
    const int count = min(share, columns - first);
    __syncthreads();
    if (count > 0) {
      const int rows = min(max(int(blockDim.x) / count, 1), (parts + AT_ONCE - 1) / AT_ONCE);
      for (int at = threadIdx.x; at < rows * count; at += blockDim.x) {
        const int row = at / count, column = first + at - row * count;
        S all = receive<AT_ONCE, S>(row, rows, parts, column);
        for (int sender = row + AT_ONCE * rows; sender < parts; sender += AT_ONCE * rows)
          all.merge(receive<AT_ONCE, S>(sender, rows, parts, column));
        table[at] = all;
      }
      table.fold(rows, count);
    }
    if (small) return;
    for (int at = threadIdx.x; at < count; at += blockDim.x) send(parts, first + at, table[at]);
    __syncthreads();
    for (int column = threadIdx.x; column < columns; column += blockDim.x)
      table[column] = receive<1, S>(parts, 0, parts + 1, column);
    __syncthreads();
  }

  // For one summary that all of a block's threads have.
  template <int BLOCK, class S> DEVICE void merge(S& summary) {
    if (!trades()) return;
    ++round;
    if (threadIdx.x == 0) send(part, 0, summary);
    summary = S::empty();
    for (int sender = threadIdx.x; sender < parts; sender += BLOCK) summary.merge(receive<1, S>(sender, 0, parts, 0));
    summary.template merge_group<BLOCK>();
  }
};
