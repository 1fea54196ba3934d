// The loops of pooling along the row. Each takes several rows, since one may be only a few vectors long.
#pragma once

#include "pool/method.h"

namespace stridewise {

// The rows of the source under a row of the target.
template <class T>
struct Stripe {
  const Index* offsets;
  const T* shares;  // Of each in its averages, backward.
  Index count;
  T share;  // Of the target row in its averages, forward.
};

// Reduces `count` elements down each stripe into a row of `target`.
template <class T>
struct DownPass {
  std::span<const Stripe<T>> stripes;
  const T *source, *norms;  // Backward, dy is divided by the norms, which are laid out as it is.
  const T* shares;          // Of each element in its average, backward.
  Index count;
  T* target;
  Index pitch;
  Ahead ahead;  // What the other pass is about to need. Each of the two would otherwise leave one stream idle.

  void run(Pooling, bool backward) const;
};

// Reduces `taps` elements, `gap` apart, into each of the `count` elements of a row of `target`.
template <class T>
struct AlongPass {
  std::span<const Stripe<T>> stripes;
  const T* source;
  Index source_pitch, taps, gap, stride;  // The stride is 1 or 2.
  const T* factors;                       // Of each sum.
  Index factor_pitch, count;
  T* target;
  Index pitch;
  Ahead ahead;

  void run(Pooling) const;
};

// Cells `step` apart in rows `pitch` apart, both in elements.
template <class T>
struct Cells {
  T* first;
  Index step, pitch;
};

// Copies `count` cells of `depth` elements in each row. Gaps in the target may be filled with zeros.
template <class T>
void copy_cells(Cells<const T> from, Cells<T> to, Index rows, Index count, Index depth);

// Takes the roots if asked to, and says whether all are finite.
template <class T>
bool finish_norms(T* first, Index pitch, Index rows, Index count, bool take_roots);

}  // namespace stridewise
