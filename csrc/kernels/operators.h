// The entries of this instruction set's `Kernels` table.
#pragma once

#include "api.h"

namespace fulltilt::FULLTILT_ISA {

bool convolve(const Convolution&, const Method&, const float* input, const float* weight, const float* bias,
              float* output, double* moments);
void convolve_and_activate(const Convolution&, const Method&, const Activation&, const float* input,
                           const float* weight, const float* bias, float* output, float* activated);
bool input_gradient(const Convolution&, const Method&, const float* upstream, const float* weight, const float* bias,
                    float* result);
void weight_gradient(const Convolution&, const Method&, const float* upstream, const float* input, float* result);
void attention_forward(const Attention&, const AttentionTensors&);
void attention_backward(const Attention&, const AttentionTensors&, const AttentionGradients&);
void recurrence_forward(const Recurrence&, std::span<const RecurrenceTensors>, float* output);
void recurrence_backward(const Recurrence&, std::span<const RecurrenceTensors>, std::span<const RecurrenceGradients>,
                         const float* upstream);
void sum_rows(Index rows, Index columns, const float* matrix, float* sums);
void epilogue_forward(const Epilogue&, const EpilogueTensors&);
void epilogue_backward(const Epilogue&, const EpilogueTensors&, const EpilogueGradients&);
void transpose_batch(Index batch, Index rows, Index columns, const float* source, float* target);
void pointwise(const Pointwise&, std::span<const std::uintptr_t> operands);
void multiply_matrices(const MatrixProducts&, float* out);
void extreme(const Along&, bool largest, const float* source, float* values, Index* places);
void softmax(Index rows, Index columns, bool takes_log, const float* source, float* result);
void gather(const Indexing&, const float* source, float* picked);
void scatter_add(const Indexing&, const float* base, const float* picked, float* sum);
void propagate(const Edges&, const float* base, const float* source, float* sum);
void row_norm_forward(const RowNorm&, const RowDropout&, const RowNormTensors&);
void row_norm_backward(const RowNorm&, const RowDropout&, const RowNormTensors&, const RowNormGradients&);
void cross_entropy_forward(const CrossEntropy&, const float* scores, const Index* targets, float* losses,
                           float* statistics);
void cross_entropy_backward(const CrossEntropy&, const float* scores, const Index* targets, const float* statistics,
                            const float* upstream, float* of_scores);
void adam(const Adam&, std::span<const Parameter>);
void sgd(const Sgd&, std::span<const Parameter>);
double clip(double largest_norm, std::span<const Parameter>);

}  // namespace fulltilt::FULLTILT_ISA
