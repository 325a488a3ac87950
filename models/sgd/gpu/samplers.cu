// The exact samplers of mechanisms/word_samplers.py, with one ChaCha20 stream for each thread (MEC-14 to MEC-16).
// The constants in capitals are defined by sampler.py.

struct Key {
    Word words[4];
};

struct BoxTable {
    const short *bins;
    const short *levels;
    Index interior_count;
    Index tail_index;
    double tolerance;
};

struct Stratum {
    Index first_mask;
    Index first_unit;
    Index unit_count;
    double rate;
};

FUNCTION unsigned rotate_left(unsigned value, int count) { return value << count | value >> (32 - count); }

FUNCTION void apply_quarter_round(unsigned &a, unsigned &b, unsigned &c, unsigned &d) {
    a += b, d = rotate_left(d ^ a, 16);
    c += d, b = rotate_left(b ^ c, 12);
    a += b, d = rotate_left(d ^ a, 8);
    c += d, b = rotate_left(b ^ c, 7);
}

// The key stream of RFC 8439 as little-endian 64-bit words, from block 0 on.
struct WordStream {
    unsigned state[16];
    Word block[8];
    int unread_count;

    FUNCTION WordStream(const Key &key, unsigned purpose, unsigned step, unsigned index) : unread_count(0) {
        state[0] = 0x61707865, state[1] = 0x3320646e, state[2] = 0x79622d32, state[3] = 0x6b206574;
#pragma unroll
        for (int i = 0; i < 8; i++) state[4 + i] = (unsigned)(key.words[i / 2] >> (i % 2 * 32));
        state[12] = 0, state[13] = purpose, state[14] = step, state[15] = index;
    }

    FUNCTION void generate_block() {
        unsigned x[16];
#pragma unroll
        for (int i = 0; i < 16; i++) x[i] = state[i];
        for (int double_round = 0; double_round < 10; double_round++) {
#pragma unroll
            for (int i = 0; i < 4; i++) apply_quarter_round(x[i], x[4 + i], x[8 + i], x[12 + i]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                apply_quarter_round(x[i], x[4 + (i + 1) % 4], x[8 + (i + 2) % 4], x[12 + (i + 3) % 4]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            block[i] = (Word)(x[2 * i + 1] + state[2 * i + 1]) << 32 | (x[2 * i] + state[2 * i]);
        state[12]++, unread_count = 8;
    }

    // The block is shifted, and never indexed by a variable, so that it stays in registers.
    FUNCTION Word read_word() {
        if (!unread_count) generate_block();
        Word word = block[0];
#pragma unroll
        for (int i = 0; i < 7; i++) block[i] = block[i + 1];
        unread_count--;
        return word;
    }
};

enum Decision { ACCEPTED, REJECTED, UNDECIDED };

// Make one proposal. `point` becomes floor(x * 2^FRACTION_BITS).
FUNCTION Decision decide_proposal(WordStream &stream, const BoxTable &table, Index &point) {
    const Index bin_width = 1LL << POSITION_BITS, unit = 1LL << FRACTION_BITS;
    Word word = stream.read_word();
    Index box = word >> POSITION_BITS;
    point = table.bins[box] * bin_width + (Index)(word % bin_width);
    if (box < table.interior_count) return ACCEPTED;

    double height = table.levels[box] + (double)(stream.read_word() >> (64 - POSITION_BITS)) / bin_width;
    int depth = 0;
    if (box >= table.tail_index) {
        depth = __ffsll((Index)stream.read_word());
        if (!depth) return UNDECIDED;
        point += (point > 0 ? unit : -unit) * (depth - 1);
    }
    double x = (double)point / unit;
    double distance = height - PEAK_HEIGHT * exp(depth * 0.6931471805599453 - 0.5 * x * x);
    return distance < -table.tolerance ? ACCEPTED : distance > table.tolerance ? REJECTED : UNDECIDED;
}

// Threads: [step, group]. An undecided group gets UNDECIDED_MARK in its first entry, for the host to replace.
KERNEL sample_noise(Index thread_count, Key key, BoxTable table, Index first_step, Index size, Index log2_std,
                    Index *noise, Index *has_undecided) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index group = thread.take_coordinate((size + NOISE_GROUP_SIZE - 1) / NOISE_GROUP_SIZE), step = thread.index;
    Index *samples = noise + step * size + group * NOISE_GROUP_SIZE, point;
    int sample_count = min_index(NOISE_GROUP_SIZE, size - group * NOISE_GROUP_SIZE), shift = FRACTION_BITS - log2_std;
    WordStream stream(key, PURPOSE_NOISE, first_step + step, group);
    for (int i = 0; i < sample_count;) {
        Decision decision = decide_proposal(stream, table, point);
        if (decision == ACCEPTED) samples[i++] = (point + (1LL << (shift - 1))) >> shift;
        if (decision == UNDECIDED) {
            samples[0] = UNDECIDED_MARK, *has_undecided = 1;
            return;
        }
    }
}

// The last stratum is empty, and owns the last mask.
FUNCTION Stratum find_stratum(const Stratum *strata, Index mask_index) {
    while (strata->first_mask + (strata->unit_count + 63) / 64 <= mask_index && strata->unit_count) strata++;
    return *strata;
}

// Threads: [step, mask]. A mask holds the Bernoulli samples of 64 units of one stratum.
KERNEL sample_masks(Index thread_count, Key key, const Stratum *strata, Index first_step, Index mask_count,
                    Word *masks, Index *counts) {
    Thread thread;
    Index index = thread.index;
    if (index >= thread_count) return;
    Index mask_index = thread.take_coordinate(mask_count);
    Stratum stratum = find_stratum(strata, mask_index);
    Index unit_count = stratum.unit_count - 64 * (mask_index - stratum.first_mask);
    Word selected = 0, undecided = unit_count < 64 ? (1ULL << unit_count) - 1 : ~0ULL;
    WordStream stream(key, PURPOSE_BATCH, first_step + thread.index, mask_index);
    for (double rate = stratum.rate; undecided && rate > 0;) {
        Word word = stream.read_word();
        rate *= 2;
        if (rate >= 1)
            selected |= undecided & ~word, undecided &= word, rate -= 1;
        else
            undecided &= ~word;
    }
    masks[index] = selected, counts[index] = __popcll(selected);
}

// Threads: [step, mask]. `ends` is the cumulative sum of the masks' counts.
KERNEL list_sampled_units(Index thread_count, const Stratum *strata, const Index *units, Index mask_count,
                          const Word *masks, const Index *ends, Index *sampled_units) {
    Thread thread;
    Index index = thread.index;
    if (index >= thread_count) return;
    Index mask_index = thread.take_coordinate(mask_count), target = index ? ends[index - 1] : 0;
    Stratum stratum = find_stratum(strata, mask_index);
    units += stratum.first_unit + 64 * (mask_index - stratum.first_mask);
    for (Word mask = masks[index]; mask; mask &= mask - 1) sampled_units[target++] = units[__ffsll((Index)mask) - 1];
}

// Threads: [number]. The index of a number among all that the key has given is the rest of its nonce.
KERNEL sample_uniforms(Index thread_count, Key key, Index first_index, double *uniforms) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index index = first_index + thread.index;
    WordStream stream(key, PURPOSE_UNIFORM, index >> 32, index);
    uniforms[thread.index] = (double)(stream.read_word() >> 11) / (1LL << 53);
}

// One thread. It exposes a key stream to the self-test.
KERNEL generate_words(Index thread_count, Key key, Index purpose, Index step, Index index, Index size, Word *words) {
    if (Thread().index >= thread_count) return;
    WordStream stream(key, purpose, step, index);
    for (Index i = 0; i < size; i++) words[i] = stream.read_word();
}
