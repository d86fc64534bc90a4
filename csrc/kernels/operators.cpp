#include "kernels/operators.h"

#include "kernels/integer_matmul.h"

namespace fulltilt::FULLTILT_ISA {

// A constant, because start-up code in this file would use instructions that the processor may lack.
extern constexpr Kernels kernels{
    FULLTILT_NAME(FULLTILT_ISA),
    kLanes,
    has_integers,
    convolve,
    convolve_and_activate,
    input_gradient,
    weight_gradient,
    attention_forward,
    attention_backward,
    recurrence_forward,
    recurrence_backward,
    sum_rows,
    epilogue_forward,
    epilogue_backward,
    transpose_batch,
    pointwise,
    multiply_matrices,
    extreme,
    softmax,
    gather,
    scatter_add,
    propagate,
    row_norm_forward,
    row_norm_backward,
    cross_entropy_forward,
    cross_entropy_backward,
    adam,
    sgd,
    clip,
};

}  // namespace fulltilt::FULLTILT_ISA
