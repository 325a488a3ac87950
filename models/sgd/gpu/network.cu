// One step of DP-SGD for all banks at once (TRN-4, TRN-15, TRN-18). Each value goes through the same IEEE 754
// operations, in the same order, as in cpu_kernel.py and cpu_optimizer.py. `Real`, its integer type `RealBits` and the
// constants in capitals are defined by workspace.py.
//
// Each row of a batch has one record: the inputs of every layer, then the loss gradients at the outputs of every
// layer. Each part is padded with zeros to a multiple of LANE_COUNT, and all of it is rewritten for every row.

struct Layer {
    Index input_count;
    Index output_count;
    Index parameters;
    Index inputs;
    Index gradients;
    Index weights;
    Index transposed_weights;
    Index first_block;
};

struct Bank {
    const void *values;
    const unsigned char *labels;
    Index value_count;
    const Index *sources;
    const float *shapes;
    const Index *rows;
    const double *row_weights;
    const Index *bounds;
    double clip_bound;
    double max_scale;
    Index group_size;
    double offset;
    const Index *noise;
    const double *bias_corrections;
    double gradient_scale;
    double learning_rate;
};

struct Layout {
    const Layer *layers;
    const Bank *banks;
    Index *step;
    double *parameters;
    double *moments;
    Real *weights;
    Real *records;
    Real *factors;
    Word *partial_sums;
    Index layer_count;
    Index parameter_count;
    Index weight_count;
    Index record_size;
    Index row_capacity;
    Index partial_count;
    Index rows_per_unit;
    Index has_grid;
    double cancellation_margin;
};

struct alignas(BLOCK_WIDTH * sizeof(Real)) Quad {
    Real lanes[BLOCK_WIDTH];
};

FUNCTION Quad load_quad(const Real *address) { return *(const Quad *)address; }

FUNCTION void store_quad(Real *address, const Quad &quad) { *(Quad *)address = quad; }

FUNCTION Index pad_width(Index width) { return (width + LANE_COUNT - 1) / LANE_COUNT * LANE_COUNT; }

// The rows of one bank's batch from `first_row` on, as far as they fit into the records.
struct Pass {
    const Bank &bank;
    Index start, row_count;
    Real *records;
    const Real *weights;

    FUNCTION Pass(const Layout &layout, Index bank_index, Index first_row) : bank(layout.banks[bank_index]) {
        start = bank.bounds[*layout.step] + first_row;
        row_count = min_index(bank.bounds[*layout.step + 1] - start, layout.row_capacity);
        records = layout.records + bank_index * layout.row_capacity * layout.record_size;
        weights = layout.weights + bank_index * layout.weight_count;
    }
};

// Threads: [bank, parameter]. It also advances the step, which no thread of this kernel reads.
KERNEL begin_step(Index thread_count, Layout layout) {
    Thread thread;
    if (thread.index >= thread_count) return;
    if (!thread.index) ++*layout.step;
    Real value = (Real)layout.parameters[thread.index];
    Index index = thread.take_coordinate(layout.parameter_count), depth = layout.layer_count - 1;
    while (layout.layers[depth].parameters > index) depth--;
    Layer layer = layout.layers[depth];
    Real *weights = layout.weights + thread.index * layout.weight_count;
    thread.index = index - layer.parameters;
    Index column = thread.take_coordinate(layer.output_count), row = thread.index;
    weights[layer.weights + row * pad_width(layer.output_count) + column] = value;
    if (depth || layout.layer_count == 1)
        weights[layer.transposed_weights + column * pad_width(layer.input_count + 1) + row] = value;
}

// One feature of `Encoding.compute_features`.
FUNCTION float encode_feature(float value, const float *shape, Index width) {
    float feature = (value - shape[0]) * shape[width];
    feature = feature < 0 ? 0 : feature > 1 ? 1 : feature;
    return (feature * (value < shape[2 * width] ? 1.0f : 0.0f) - shape[3 * width]) * shape[4 * width];
}

// Threads: [bank, row, padded input].
KERNEL gather_rows(Index thread_count, Layout layout, Layer layer, Index first_row) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index column = thread.take_coordinate(pad_width(layer.input_count + 1));
    Index row = thread.take_coordinate(layout.row_capacity);
    Pass pass(layout, thread.index, first_row);
    if (row >= pass.row_count) return;
    const Bank &bank = pass.bank;
    Index source = bank.rows[pass.start + row] * bank.value_count;
    Real input = column == layer.input_count;
    if (column < layer.input_count && bank.sources) {
        float value = ((const float *)bank.values)[source + bank.sources[column]];
        input = encode_feature(value, bank.shapes + column, layer.input_count);
    } else if (column < layer.input_count) {
        input = ((const Real *)bank.values)[source + column];
    }
    pass.records[row * layout.record_size + layer.inputs + column] = input;
}

// Multiply BLOCK_HEIGHT records by BLOCK_WIDTH columns of a matrix, with one fused multiply-add for each term.
FUNCTION void multiply_block(const Real *left, Index left_stride, const Real *right, Index right_stride, int depth,
                             Quad (&block)[BLOCK_HEIGHT]) {
#pragma unroll 2
    for (int start = 0; start < depth; start += BLOCK_WIDTH) {
        Quad rights[BLOCK_WIDTH];
#pragma unroll
        for (int k = 0; k < BLOCK_WIDTH; k++) rights[k] = load_quad(right + (start + k) * right_stride);
#pragma unroll
        for (int i = 0; i < BLOCK_HEIGHT; i++) {
            Quad lefts = load_quad(left + i * left_stride + start);
#pragma unroll
            for (int k = 0; k < BLOCK_WIDTH; k++)
#pragma unroll
                for (int j = 0; j < BLOCK_WIDTH; j++)
                    block[i].lanes[j] = fma(lefts.lanes[k], rights[k].lanes[j], block[i].lanes[j]);
        }
    }
}

// Threads: [bank, block of rows, block of the padded inputs of `following`].
KERNEL propagate_forward(Index thread_count, Layout layout, Layer layer, Layer following, Index first_row) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index column = BLOCK_WIDTH * thread.take_coordinate(pad_width(layer.output_count + 1) / BLOCK_WIDTH);
    Index row = BLOCK_HEIGHT * thread.take_coordinate(layout.row_capacity / BLOCK_HEIGHT);
    Pass pass(layout, thread.index, first_row);
    if (row >= pass.row_count) return;
    Real *records = pass.records + row * layout.record_size;
    Quad block[BLOCK_HEIGHT] = {};
    if (column < layer.output_count)
        multiply_block(records + layer.inputs, layout.record_size, pass.weights + layer.weights + column,
                       pad_width(layer.output_count), layer.input_count + 1, block);
#pragma unroll
    for (int i = 0; i < BLOCK_HEIGHT; i++) {
#pragma unroll
        for (int j = 0; j < BLOCK_WIDTH; j++) {
            Real &value = block[i].lanes[j];
            if (column + j >= layer.output_count)
                value = column + j == layer.output_count;  // the input of the bias, then the padding
            else if (value <= 0)
                value = 0;
        }
        store_quad(records + i * layout.record_size + following.inputs + column, block[i]);
    }
}

// Threads: [bank, block of rows, block of the padded outputs of `previous`].
KERNEL propagate_backward(Index thread_count, Layout layout, Layer layer, Layer previous, Index first_row) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index column = BLOCK_WIDTH * thread.take_coordinate(pad_width(layer.input_count) / BLOCK_WIDTH);
    Index row = BLOCK_HEIGHT * thread.take_coordinate(layout.row_capacity / BLOCK_HEIGHT);
    Pass pass(layout, thread.index, first_row);
    if (row >= pass.row_count) return;
    Real *records = pass.records + row * layout.record_size;
    Quad block[BLOCK_HEIGHT] = {};
    multiply_block(records + layer.gradients, layout.record_size, pass.weights + layer.transposed_weights + column,
                   pad_width(layer.input_count + 1), layer.output_count, block);
#pragma unroll
    for (int i = 0; i < BLOCK_HEIGHT; i++) {
        Quad activations = load_quad(records + i * layout.record_size + layer.inputs + column);
#pragma unroll
        for (int j = 0; j < BLOCK_WIDTH; j++)
            if (column + j >= layer.input_count || activations.lanes[j] <= 0) block[i].lanes[j] = 0;
        store_quad(records + i * layout.record_size + previous.gradients + column, block[i]);
    }
}

// LANE_COUNT running sums, which are then added in a balanced tree.
FUNCTION double compute_dot_product(const Real *left, const Real *right, int size) {
    Real sums[LANE_COUNT] = {};
#pragma unroll 2
    for (int start = 0; start < size; start += LANE_COUNT)
#pragma unroll
        for (int lane = 0; lane < LANE_COUNT; lane += BLOCK_WIDTH) {
            Quad lefts = load_quad(left + start + lane), rights = load_quad(right + start + lane);
#pragma unroll
            for (int j = 0; j < BLOCK_WIDTH; j++) sums[lane + j] = fma(lefts.lanes[j], rights.lanes[j], sums[lane + j]);
        }
#pragma unroll
    for (int half = LANE_COUNT / 2; half; half /= 2)
#pragma unroll
        for (int lane = 0; lane < LANE_COUNT / 2; lane++)
            if (lane < half) sums[lane] += sums[lane + half];
    return sums[0];
}

// Threads: [bank, row]. The loss gradient at the logit of the output `layer`.
KERNEL compute_errors(Index thread_count, Layout layout, Layer layer, Index first_row) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index row = thread.take_coordinate(layout.row_capacity);
    Pass pass(layout, thread.index, first_row);
    if (row >= pass.row_count) return;
    Real *record = pass.records + row * layout.record_size;
    const Real *weights = pass.weights + layer.transposed_weights;
    double logit = compute_dot_product(record + layer.inputs, weights, layer.input_count + 1);
    double error = 1 / (1 + exp(-logit)) - (pass.bank.labels[pass.bank.rows[pass.start + row]] != 0);
    if (pass.bank.row_weights) error *= pass.bank.row_weights[pass.start + row];
    for (int lane = 0; lane < LANE_COUNT; lane++) record[layer.gradients + lane] = lane ? 0 : (Real)error;
}

// Threads: [bank, unit]. The clipping factor of TRN-5 and UNI-4. A unit whose norm is not finite is erased.
KERNEL compute_factors(Index thread_count, Layout layout, Index first_row) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index row = layout.rows_per_unit * thread.take_coordinate(layout.row_capacity / layout.rows_per_unit);
    Pass pass(layout, thread.index, first_row);
    if (row >= pass.row_count) return;
    Real *records = pass.records + row * layout.record_size;
    double diagonal = 0, total = 0;
    for (int depth = 0; depth < layout.layer_count; depth++) {
        Layer layer = layout.layers[depth];
        for (int slot = 0; slot < layout.rows_per_unit; slot++)
            for (int other_slot = 0; other_slot <= slot; other_slot++) {
                const Real *left = records + slot * layout.record_size;
                const Real *right = records + other_slot * layout.record_size;
                double inputs = compute_dot_product(left + layer.inputs, right + layer.inputs, layer.input_count + 1);
                double gradients =
                    compute_dot_product(left + layer.gradients, right + layer.gradients, layer.output_count);
                if (other_slot == slot)
                    diagonal += inputs * (gradients + UNDERFLOW_MARGIN);
                else
                    total += 2 * inputs * gradients;
            }
    }
    double squared_norm = fabs(total + diagonal) + layout.cancellation_margin * diagonal, factor = 0;
    if (squared_norm <= MAX_SQUARED_NORM)
        factor = fmin(pass.bank.max_scale, pass.bank.clip_bound / sqrt(squared_norm));
    else
        for (Index i = 0; i < layout.rows_per_unit * layout.record_size; i++) records[i] = 0;
    for (int slot = 0; slot < layout.rows_per_unit; slot++)
        layout.factors[thread.index * layout.row_capacity + row + slot] = (Real)factor;
}

template <class Target, class Source> FUNCTION Target cast_bits(Source source) {
    Target target;
    memcpy(&target, &source, sizeof(target));
    return target;
}

// Threads: [bank, row, block of gradients]. Odd significands rule out ties when products are rounded to the grid.
KERNEL scale_gradients(Index thread_count, Layout layout, Layer first_layer, Index first_row) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index column = BLOCK_WIDTH * thread.take_coordinate((layout.record_size - first_layer.gradients) / BLOCK_WIDTH);
    const Real *factor = layout.factors + thread.index;
    Index row = thread.take_coordinate(layout.row_capacity);
    Pass pass(layout, thread.index, first_row);
    if (row >= pass.row_count) return;
    Real *address = pass.records + row * layout.record_size + first_layer.gradients + column;
    Quad gradients = load_quad(address);
#pragma unroll
    for (int j = 0; j < BLOCK_WIDTH; j++) {
        Real scaled = gradients.lanes[j] * *factor;
        gradients.lanes[j] = cast_bits<Real>(cast_bits<RealBits>(scaled) | (scaled != 0));
    }
    store_quad(address, gradients);
}

// A sum holds an integer modulo 2^64 if there is a grid, and the bits of a float64 otherwise.
FUNCTION Word add_sums(Word left, Word right, bool has_grid) {
    return has_grid ? left + right : cast_bits<Word>(cast_bits<double>(left) + cast_bits<double>(right));
}

// Threads: [bank, partial sum, block of a layer's matrix]. Tile t of a batch goes to partial sum t % partial_count,
// so even a floating-point sum does not depend on the capacity or on the other banks.
KERNEL accumulate_gradients(Index thread_count, Layout layout, Index block_count, Index first_row) {
    Thread thread;
    if (thread.index >= thread_count) return;
    Index block_index = thread.take_coordinate(block_count), depth = layout.layer_count - 1;
    Word *sums = layout.partial_sums + thread.index * layout.parameter_count;
    Index first_tile_row = TILE_ROW_COUNT * thread.take_coordinate(layout.partial_count);
    Pass pass(layout, thread.index, first_row);
    if (first_tile_row >= pass.row_count) return;
    while (layout.layers[depth].first_block > block_index) depth--;
    Layer layer = layout.layers[depth];
    thread.index = block_index - layer.first_block;
    Index column = BLOCK_WIDTH * thread.take_coordinate((layer.output_count + BLOCK_WIDTH - 1) / BLOCK_WIDTH);
    Index top = BLOCK_HEIGHT * thread.index, group_size = pass.bank.group_size;
    int height = min_index(BLOCK_HEIGHT, layer.input_count + 1 - top);
    int width = min_index(BLOCK_WIDTH, layer.output_count - column);
    sums += layer.parameters + top * layer.output_count + column;
    Real offset = (Real)pass.bank.offset;

    Word totals[BLOCK_HEIGHT][BLOCK_WIDTH];
#pragma unroll
    for (int i = 0; i < BLOCK_HEIGHT; i++)
#pragma unroll
        for (int j = 0; j < BLOCK_WIDTH; j++)
            totals[i][j] = first_row && i < height && j < width ? sums[i * layer.output_count + j] : 0;
    for (Index tile = first_tile_row; tile < pass.row_count; tile += TILE_ROW_COUNT * layout.partial_count) {
        Index tile_end = min_index(tile + TILE_ROW_COUNT, pass.row_count);
        for (Index group = tile; group < tile_end; group += group_size) {
            Real block[BLOCK_HEIGHT][BLOCK_WIDTH];
#pragma unroll
            for (int i = 0; i < BLOCK_HEIGHT; i++)
#pragma unroll
                for (int j = 0; j < BLOCK_WIDTH; j++) block[i][j] = offset;
            const Real *record = pass.records + group * layout.record_size;
            int row_count = min_index(group_size, tile_end - group);
#pragma unroll 4
            for (int row = 0; row < row_count; row++, record += layout.record_size) {
                Quad gradients = load_quad(record + layer.gradients + column);
#pragma unroll
                for (int i = 0; i < BLOCK_HEIGHT; i += BLOCK_WIDTH) {
                    Quad inputs = load_quad(record + layer.inputs + top + i);
#pragma unroll
                    for (int k = 0; k < BLOCK_WIDTH; k++)
#pragma unroll
                        for (int j = 0; j < BLOCK_WIDTH; j++)
                            block[i + k][j] = fma(inputs.lanes[k], gradients.lanes[j], block[i + k][j]);
                }
            }
#pragma unroll
            for (int i = 0; i < BLOCK_HEIGHT; i++)
#pragma unroll
                for (int j = 0; j < BLOCK_WIDTH; j++) {
                    Real value = block[i][j] - offset;
                    Word term = layout.has_grid ? (Word)llrint(value) : cast_bits<Word>((double)value);
                    totals[i][j] = add_sums(totals[i][j], term, layout.has_grid);
                }
        }
    }
#pragma unroll
    for (int i = 0; i < BLOCK_HEIGHT; i++)
#pragma unroll
        for (int j = 0; j < BLOCK_WIDTH; j++)
            if (i < height && j < width) sums[i * layer.output_count + j] = totals[i][j];
}

// Add the partial sums that this step has written for one parameter.
FUNCTION Word reduce_partial_sums(const Layout &layout, Index bank_index, Index parameter_index) {
    Index tile_count = (Pass(layout, bank_index, 0).row_count + TILE_ROW_COUNT - 1) / TILE_ROW_COUNT;
    const Word *sums = layout.partial_sums + bank_index * layout.partial_count * layout.parameter_count;
    Word total = 0;
    for (Index i = 0; i < min_index(tile_count, layout.partial_count); i++)
        total = add_sums(total, sums[i * layout.parameter_count + parameter_index], layout.has_grid);
    return total;
}

// Threads: [parameter] of the first bank.
KERNEL store_sums(Index thread_count, Layout layout, Word *sums) {
    Thread thread;
    if (thread.index < thread_count) sums[thread.index] = reduce_partial_sums(layout, 0, thread.index);
}

// Threads: [bank, parameter]. The integer noise is added before anything is converted to floating point.
KERNEL update_parameters(Index thread_count, Layout layout) {
    Thread thread;
    Index index = thread.index, step = *layout.step;
    if (index >= thread_count) return;
    Index parameter_index = thread.take_coordinate(layout.parameter_count);
    const Bank &bank = layout.banks[thread.index];
    Word total = reduce_partial_sums(layout, thread.index, parameter_index);
    double sum = layout.has_grid ? (double)(Index)(total + bank.noise[step * layout.parameter_count + parameter_index])
                                 : cast_bits<double>(total);
    if (!bank.bias_corrections) {
        layout.parameters[index] -= sum * (bank.learning_rate * bank.gradient_scale);
        return;
    }
    const double *corrections = bank.bias_corrections + 2 * step;
    double gradient = sum * bank.gradient_scale, &mean = layout.moments[2 * index];
    double &mean_square = layout.moments[2 * index + 1];
    mean += 0.1 * (gradient - mean);
    mean_square += 0.001 * (gradient * gradient - mean_square);
    double direction = mean / ((sqrt(mean_square / corrections[1]) + 1e-8) * corrections[0]);
    layout.parameters[index] -= bank.learning_rate * direction;
}
