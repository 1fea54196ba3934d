// The rows of a pool's source that one row of its target reads.
#pragma once

#include "pool/method.h"

namespace stridewise {

class SourceRows {
 public:
  // Offsets count in `strides`, which has one for each outer axis.
  SourceRows(const PoolJob& job, Index target_row, const Coord& strides)
      : job_(job), rank_(job.rank() - 1), divisor_(job.divisor.constant) {
    const Coord& size = job.target().size;
    for (int a = rank_ - 1; a >= 0; target_row /= size[a--]) {
      const Index i = target_row % size[a];
      runs_[a] = job.source_run(a, i);
      extent_[a] = runs_[a].count, steps_[a] = runs_[a].step * strides[a], base_ += runs_[a].first * strides[a];
      if (job.kind == Pooling::average && !job.backward) divisor_ *= job.counted(a, i);
    }
  }

  Index count() const { return volume(rank_, extent_); }
  void write_offsets(Index* offsets) const { list_offsets(rank_, extent_, steps_, base_, offsets); }

  // Forward, an average's divisor without the last axis's factor.
  double divisor() const { return divisor_; }

  // Backward, one over that divisor, which differs from one source row to the next.
  template <class T>
  void write_shares(T* shares) const {
    for_each_point(rank_, extent_, [&](const Coord& at) {
      double cells = divisor_;
      for (int a = 0; a < rank_; ++a) cells *= job_.counted(a, runs_[a].first + at[a] * runs_[a].step);
      *shares++ = T(1 / cells);
    });
  }

 private:
  const PoolJob& job_;
  int rank_;
  Run runs_[kMaxRank];
  Coord extent_, steps_;
  Index base_ = 0;
  double divisor_;
};

}  // namespace stridewise
