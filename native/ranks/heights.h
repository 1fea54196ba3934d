// The taps that count in each channel, with their heights.
#pragma once

#include "ranks/tiling.h"

namespace stridewise::ranks {

struct RaisedTap {
  Index number, offset;
  double height;
};

inline bool counts(const OrderProblem& problem, const Heights& heights, Index channel_start, Index tap) {
  return problem.has_tap(tap) && !(heights.values && heights.values[channel_start + tap] == -HUGE_VAL);
}

inline std::vector<std::vector<RaisedTap>> raised_taps(const OrderProblem& problem, const Heights& heights,
                                                       const Tiling& tiling) {
  const std::vector<Index> offsets = tiling.tap_offsets();
  std::vector<std::vector<RaisedTap>> channels(heights.channel_axis < 0 ? 1 : problem.axes[heights.channel_axis].size);
  Index start = 0;
  for (std::vector<RaisedTap>& taps : channels) {
    for (Index tap = 0; tap < std::ssize(offsets); ++tap)
      if (counts(problem, heights, start, tap))
        taps.push_back({tap, offsets[tap], heights.values ? heights.values[start + tap] : 0});
    start += std::ssize(offsets);
  }
  return channels;
}

}  // namespace stridewise::ranks
