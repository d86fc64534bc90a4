// What the kernels offer, whichever instruction set they were compiled for.
//
// Activations are dense float32 in the order (sample, row, column, channel). A signal is an image of height 1, and a
// matrix is a batch of images of one pixel. Callers check shapes; the kernels trust them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fulltilt {

using Index = std::int64_t;

// What a tensor may hold. The kernels compute in the first, and pointwise programs convert the others.
enum class Element { float32, boolean, int64, bfloat16, float16 };

// A window that slides along one spatial axis. Padding after the input follows from the output's length.
struct Axis {
  Index input = 1, output = 1, taps = 1, stride = 1, padding = 0, dilation = 1;
};

struct Convolution {
  Index batch, in_channels, out_channels, groups;
  Axis y, x;
  bool weights_channels_last;  // (out, row, column, in) instead of (out, in, row, column)
};

// A Winograd transform along one axis: `points` products give `points - taps + 1` outputs. {1, 1} transforms nothing.
struct Tile {
  int points = 1, taps = 1;
  bool operator==(const Tile&) const = default;
};

// `depthwise` also takes groups with as many inputs as outputs, if their width divides a vector or is a multiple of
// one.
enum class Algorithm { direct, depthwise, winograd };

// What runs the matrix products inside a kernel: our own in floats, our own with the operands rounded to 16 bits, or
// PyTorch's.
enum class Multiplier { floats, integers, pytorch };

// The size of a block that is used again and again, and so should stay in a core's second-level cache.
constexpr Index kUsualCachedFloats = 150'000;

struct Method {
  Algorithm algorithm;
  Tile y = {}, x = {};
  // Winograd first reads the source. It then goes direct if the values span a huge range, and otherwise makes a window
  // of zeros give exactly the bias.
  bool checks_magnitudes = false;
  Multiplier multiplier = Multiplier::floats;
  Index cached_floats = kUsualCachedFloats;
};

enum class Norm { none, batch, running, group };
enum class ActivationKind { clamp, leaky_relu, elu, tanh, sigmoid, silu, gelu, gelu_tanh, hardswish };
enum class Pool { none, max, average, average_without_padding };

struct Activation {
  ActivationKind kind;
  // The bounds of `clamp`, where NaN means no bound. `first` is also the slope of `leaky_relu` and the alpha of `elu`.
  float first, second;
};

// What follows a convolution: pool(activation(norm(input) + residual)), with every stage optional.
struct Epilogue {
  Index batch, channels;
  Norm norm;
  Index groups;  // of channels that share statistics
  double epsilon, momentum;
  Activation activation;
  Pool pool;
  Axis y, x;
  bool activate_before_max;  // otherwise only the maximum is activated
};

// The other workers that hold a part of this batch. `all_reduce` replaces each value by its sum over all of them.
struct Peers {
  void (*all_reduce)(const Peers&, std::span<double> values);
};

// Null where a stage is absent or a result is not wanted.
struct EpilogueTensors {
  const float *input, *residual, *weight, *bias;
  float *running_mean, *running_variance;
  float* statistics;  // the means used, then the variances
  float* output;      // given to the backward pass, it supplies the activation's slope
  float* picked;      // the input at each maximum
  std::int32_t* argmax;
  const Peers* peers;               // with them, batch norm measures the whole batch
  const double* moments = nullptr;  // of the input, if `convolve` has taken them
};

struct EpilogueGradients {
  const float* output;
  float *input, *residual, *weight;
  float* bias;  // without a norm, that of a bias which was added just before
};

// Those up to `sum` touch an operand. Registers hold floats, in which a truth value is 0 or 1.
enum class Opcode {
  load,
  load_mask,     // of bytes
  load_integer,  // of 64 bits
  load_bfloat16,
  load_float16,
  dropout,        // 0 with probability `first`, else the factor that makes up for it. Its operand holds a 64-bit seed.
  store,          // a
  store_mask,     // a != 0
  store_integer,  // a, which is whole
  store_bfloat16,
  store_float16,
  sum,       // a, over the dimensions where the operand's stride is 0, into dense floats
  constant,  // first
  affine,    // a * first + second
  add,
  subtract,
  multiply,
  divide,
  power,
  maximum,  // NaN if either is
  minimum,
  equal,
  less,
  less_equal,
  absolute,
  floor,
  round_to_bfloat16,
  round_to_float16,
  square_root,
  exp,
  expm1,
  log,
  log1p,
  sin,
  cos,
  erf,
  select,    // a ? b : c
  activate,  // a
  slope,     // the activation's derivative at a, times b
};

// `a`, `b` and `c` are the numbers of earlier instructions, or -1.
struct Instruction {
  Opcode opcode;
  int a = -1, b = -1, c = -1, operand = 0;
  double first = 0, second = 0;
  ActivationKind kind = ActivationKind::clamp;
};

struct Pointwise;  // in runtime/pointwise.h

// Element (i, j) of each matrix in a batch that has two dimensions. A stride of 0 repeats.
struct Matrices {
  const float* data;
  Index outer_stride, inner_stride, row_stride, column_stride;
};

// out = left * right + bias, where `out` is dense and `bias` is a row or null. All sizes are positive.
struct MatrixProducts {
  Index outer, inner, rows, columns, depth;
  Matrices left, right;
  const float* bias;
  Multiplier multiplier = Multiplier::floats;  // which are never integers
};

// The middle dimension of a dense array.
struct Along {
  Index outer, length, inner;
};

// Places along the middle dimension of an array, `picks` of them for each of its other places. A negative one counts
// from the end. One that is `ignored` or out of range gathers a zero, and scatters nothing.
struct Indexing {
  Along along;
  Index picks, ignored;
  const Index* indices;
  Index outer_stride, pick_stride, inner_stride;  // of `indices`
};

// Each edge adds a row of one dense matrix, times the edge's weight if there are any, to a row of another. A negative
// place counts from the end, and all must be in range.
struct Edges {
  Index count, sources, targets, columns;
  const Index *from, *to;
  const float* weights;
};

// Layer norm, or RMS norm if it does not centre, of an input to which a branch may first be added.
struct RowNorm {
  Index rows, columns;
  float epsilon;
  bool centres;
};

// Of the branch. In the whole batch, whose places fix the mask, its rows lie in runs that are `run_stride` apart.
struct RowDropout {
  double probability;
  std::uint64_t seed;
  Index first_place, run_rows, run_stride;
};

// Null where absent. The backward pass reads only the sum, the weight and the statistics.
struct RowNormTensors {
  const float *input, *branch, *weight, *bias;
  float* sum;  // what is normalised. Without a branch, it is the input itself.
  float* output;
  float* statistics;  // each row's mean and inverse deviation
};

struct RowNormGradients {
  const float *output, *sum;     // the latter from the sum's other readers
  float *input, *weight, *bias;  // without dropout, the input's is also the branch's
  float* dropped_branch;
};

// Its statistics are each row's largest score and the inverse of its sum of weights. Targets must be in range.
struct CrossEntropy {
  Index rows, classes, ignored;
  double smoothing;
};

// softmax(scale * query * key^T + bias, with `fill` where the mask says so) * value, for each head of each sample.
struct Attention {
  Index batch, heads, key_heads, queries, keys, depth, value_depth;
  float scale, fill;
  bool causal;
  bool mask_hides;           // otherwise the mask marks the scores that stay
  bool empty_rows_are_zero;  // otherwise a query that sees no key gives NaN
  double dropout;
  std::uint64_t seed;
  Index first_sample;  // its place in the whole batch
  Multiplier multiplier = Multiplier::floats;
};

// A matrix for each head of each sample. Its rows are dense, and a stride of 0 repeats them.
template <class Value>
struct Rows {
  Value* data;
  Index sample_stride, head_stride, row_stride;
};

struct AttentionTensors {
  Rows<const float> query, key, value, bias;
  Rows<const std::uint8_t> mask;
  Rows<float> output;
  float* statistics;  // for each query: its largest score, then the inverse of its sum of weights
};

struct AttentionGradients {
  Rows<const float> output;
  Rows<float> query, key, value;  // each dense
  Rows<float> bias;               // of every score. Those that a causal mask hides may be left as they are.
};

enum class Cell { tanh, relu, gru, lstm };

// One layer. Rows go step by step, as in a PackedSequence. A second direction runs backwards in time.
struct Recurrence {
  Cell cell;
  Index hidden_size, directions;
  std::span<const Index> batch_sizes;  // of each step, never rising
  Multiplier multiplier = Multiplier::floats;
  Index cached_floats = kUsualCachedFloats;
};

// One direction's tensors. The first three have a row for each step of each sample.
struct RecurrenceTensors {
  float* gates;            // the products with the input, which become the activated gates
  float* kept;             // an LSTM's memory before the step, or the product that a GRU's reset gate scales
  float* previous;         // the hidden state before the step. Null if there will be no backward pass.
  float *hidden, *memory;  // the initial states, which become the final ones
  const float *weight, *bias;
};

struct RecurrenceGradients {
  float *gates, *recurrent;  // of the products with the input and with the hidden state, which only a GRU keeps apart
  float *hidden, *memory;    // of the final states, which become those of the initial ones
};

struct Adam {
  double rate, beta1, beta2, epsilon, weight_decay;
  bool decoupled_decay, maximize;
};

struct Sgd {
  double rate, momentum, dampening, weight_decay;
  bool nesterov, maximize;
};

// One parameter with its optimizer state, all in the same memory order. State that is not kept is null.
struct Parameter {
  Index size;
  float* values;
  float* gradient;
  float *momentum, *variance, *largest_variance, *steps;
  // For a shard: the other workers' gradients, which are first added to this one, and where they fetch the result.
  std::span<const float* const> other_gradients{};
  float* shared_values = nullptr;
};

struct Kernels {
  const char* name;
  int lanes;
  bool (*has_integers)();
  // It returns whether Winograd went direct, as `input_gradient` does. Unless `moments` is null, it gets each output
  // channel's sum, followed by its sum of squares.
  bool (*convolve)(const Convolution&, const Method&, const float* input, const float* weight, const float* bias,
                   float* output, double* moments);
  // A direct convolution, and its activation while it is in cache. `activated` may be `output`.
  void (*convolve_and_activate)(const Convolution&, const Method&, const Activation&, const float* input,
                                const float* weight, const float* bias, float* output, float* activated);
  // Also a transposed convolution, hence the bias.
  bool (*input_gradient)(const Convolution&, const Method&, const float* upstream, const float* weight,
                         const float* bias, float* result);
  void (*weight_gradient)(const Convolution&, const Method&, const float* upstream, const float* input, float* result);
  void (*attention_forward)(const Attention&, const AttentionTensors&);
  void (*attention_backward)(const Attention&, const AttentionTensors&, const AttentionGradients&);
  // The output has the directions side by side.
  void (*recurrence_forward)(const Recurrence&, std::span<const RecurrenceTensors>, float* output);
  void (*recurrence_backward)(const Recurrence&, std::span<const RecurrenceTensors>,
                              std::span<const RecurrenceGradients>, const float* upstream);
  void (*sum_rows)(Index rows, Index columns, const float* matrix, float* sums);
  void (*epilogue_forward)(const Epilogue&, const EpilogueTensors&);
  void (*epilogue_backward)(const Epilogue&, const EpilogueTensors&, const EpilogueGradients&);
  void (*transpose)(Index batch, Index rows, Index columns, const float* source, float* target);
  void (*pointwise)(const Pointwise&, std::span<const std::uintptr_t> operands);
  void (*multiply_matrices)(const MatrixProducts&, float* out);
  // The first largest value or the first smallest, where NaN beats any number. `places` may be null.
  void (*extreme)(const Along&, bool largest, const float* source, float* values, Index* places);
  void (*softmax)(Index rows, Index columns, bool takes_log, const float* source, float* result);
  // `picked` is dense, with the shape (outer, picks, inner). The sum starts from `base`, or from zeros if that is null.
  void (*gather)(const Indexing&, const float* source, float* picked);
  void (*scatter_add)(const Indexing&, const float* base, const float* picked, float* sum);
  void (*propagate)(const Edges&, const float* base, const float* source, float* sum);
  void (*row_norm_forward)(const RowNorm&, const RowDropout&, const RowNormTensors&);
  void (*row_norm_backward)(const RowNorm&, const RowDropout&, const RowNormTensors&, const RowNormGradients&);
  void (*cross_entropy_forward)(const CrossEntropy&, const float* scores, const Index* targets, float* losses,
                                float* statistics);
  void (*cross_entropy_backward)(const CrossEntropy&, const float* scores, const Index* targets,
                                 const float* statistics, const float* upstream, float* of_scores);
  void (*adam)(const Adam&, std::span<const Parameter>);
  void (*sgd)(const Sgd&, std::span<const Parameter>);
  // Scales the gradients as `clip_grad_norm_` does, and returns their norm from before.
  double (*clip)(double largest_norm, std::span<const Parameter>);
};

}  // namespace fulltilt
