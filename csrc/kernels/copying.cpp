#include "kernels/copying.h"

#include "kernels/transpose.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Calls visit(from, to) at the start of each row.
template <class Visit>
FULLTILT_INLINE void for_each_row(Box size, const float* from, Box in, float* to, Box out, Visit visit) {
  for (Index plane = 0; plane < size.planes; ++plane, from += in.planes, to += out.planes) {
    for (Index row = 0; row < size.rows; ++row) visit(from + row * in.rows, to + row * out.rows);
  }
}

// Each common width gets a loop of its own, in which a row takes no branch.
template <class Copy>
FULLTILT_INLINE void copy_rows(Box size, const float* from, Box in, float* to, Box out, Copy copy) {
  const auto with_width = [&](Index columns) FULLTILT_INLINE_LAMBDA {
    for_each_row(size, from, in, to, out,
                 [=](const float* source, float* target) FULLTILT_INLINE_LAMBDA { copy(source, target, columns); });
  };
  if (size.columns < kLanes) return with_width(size.columns & (kLanes - 1));
  if (size.columns == kLanes) return with_width(kLanes);
  if (size.columns == 2 * kLanes) return with_width(2 * kLanes);
  if (size.columns == 4 * kLanes) return with_width(4 * kLanes);
  with_width(size.columns);
}

// `Rows` rows that take turns on one side, as the channels of a pixel do. The compiler vectorises these.
template <int Rows>
void weave(const float* __restrict from, Index stride, float* __restrict to, Index columns) {
  for (Index c = 0; c < columns; ++c) {
    for (int r = 0; r < Rows; ++r) to[c * Rows + r] = from[r * stride + c];
  }
}

template <int Rows>
void unweave(const float* __restrict from, float* __restrict to, Index stride, Index columns) {
  for (Index c = 0; c < columns; ++c) {
    for (int r = 0; r < Rows; ++r) to[r * stride + c] = from[c * Rows + r];
  }
}

template <int Times>
void repeat_each(const float* __restrict from, float* __restrict to, Index count) {
  for (Index i = 0; i < count; ++i) {
    for (int c = 0; c < Times; ++c) to[i * Times + c] = from[i];
  }
}

// Each of the source's dense rows becomes a column. Returns false if single floats would be quicker.
bool transpose_plane(Index rows, Index columns, const float* from, Index from_stride, float* to, Index to_stride) {
  if (rows == to_stride && rows <= 4 && columns >= kLanes) {
    (rows == 2 ? weave<2> : rows == 3 ? weave<3> : weave<4>)(from, from_stride, to, columns);
  } else if (columns == from_stride && columns <= 4 && rows >= kLanes) {
    (columns == 2 ? unweave<2> : columns == 3 ? unweave<3> : unweave<4>)(from, to, to_stride, rows);
  } else if (std::min<Index>(rows, kLanes) * std::min<Index>(columns, kLanes) > 3 * kLanes) {
    for_each_vector(rows, [=](Index row, int lanes) FULLTILT_INLINE_LAMBDA {
      read_columns(from + row * from_stride, from_stride, lanes, columns,
                   [=](Index column, Vec values)
                       FULLTILT_INLINE_LAMBDA { store(to + column * to_stride + row, values, lanes); });
    });
  } else {
    return false;
  }
  return true;
}

void copy_strided(Box size, const float* from, Box in, float* to, Box out) {
  if (size.rows > 1 && size.columns > 1) {
    const bool reads_rows = in.columns == 1 && out.rows == 1, writes_rows = in.rows == 1 && out.columns == 1;
    for (; size.planes > 0 && (reads_rows || writes_rows); --size.planes, from += in.planes, to += out.planes) {
      if (!(reads_rows ? transpose_plane(size.rows, size.columns, from, in.rows, to, out.columns)
                       : transpose_plane(size.columns, size.rows, from, in.columns, to, out.rows))) {
        break;
      }
    }
  }
  if (size.columns < 8 && size.rows > size.columns) {
    std::swap(size.rows, size.columns), std::swap(in.rows, in.columns), std::swap(out.rows, out.columns);
  }
  for_each_row(size, from, in, to, out, [=](const float* source, float* target) FULLTILT_INLINE_LAMBDA {
    _Pragma("GCC unroll 4") for (Index c = 0; c < size.columns; ++c) target[c * out.columns] = source[c * in.columns];
  });
}

}  // namespace

void copy_box(const Box& given_size, const float* from, const Box& given_in, float* to, const Box& given_out) {
  Box size = given_size, in = given_in, out = given_out;
  join_rows(size, in, out);
  const bool writes_vectors = out.columns == 1 && (kLanes > 4 || size.columns >= kLanes);  // else a part is a call
  const bool widens_column = in.rows == 1 && in.columns == 0 && out.rows == size.columns && out.columns == 1;
  if (widens_column && size.columns >= 2 && size.columns <= 4 && size.rows >= kLanes) {
    const auto repeat = size.columns == 2 ? repeat_each<2> : size.columns == 3 ? repeat_each<3> : repeat_each<4>;
    for (Index i = 0; i < size.planes; ++i) repeat(from + i * in.planes, to + i * out.planes, size.rows);
  } else if (writes_vectors && in.columns == 1) {
    copy_rows(size, from, in, to, out, [](const float* source, float* target, Index columns) FULLTILT_INLINE_LAMBDA {
      copy_row(source, target, columns);
    });
  } else if (writes_vectors && in.columns == 0) {
    copy_rows(size, from, in, to, out, [](const float* source, float* target, Index columns) FULLTILT_INLINE_LAMBDA {
      fill_row(splat(*source), target, columns);
    });
  } else {
    copy_strided(size, from, in, to, out);
  }
}

}  // namespace fulltilt::FULLTILT_ISA
