// What the methods of an integer convolution share: the problem, a call's buffers, and the way from sums to results.
#pragma once

#include "quantized/codes.h"
#include "tiles/matrix_unit.h"
#include "tiles/sweep.h"

namespace stridewise {

// The problem as seen from its source. The weights are read as signed bytes, and the inputs as `dot` takes them.
struct IntegerJob {
  IntegerJob(const ConvProblem&, const IntegerConvForm&, Dot);

  int weight(const Byte* w, Index group, Index output, Index input, Index tap) const {
    const Index pair =
        form.transposed ? (group * inputs + input) * outputs + output : (group * outputs + output) * inputs + input;
    return std::int8_t(w[pair * taps + tap] ^ (form.w_signed ? 0 : kSignBit));
  }
  bool reads_signed() const { return dot == Dot::bytes && kDotTakesSignedBytes; }
  Byte flip() const { return form.x_signed == reads_signed() ? 0 : kSignBit; }

  IntegerConvForm form;
  Dot dot;
  Index batch, groups, inputs, outputs, taps = 1;  // The channels are those of one group.
  std::vector<Axis> axes;
  Sweep sweep;
  Layout source, target;
};

// The taps of one phase of a sweep.
struct PhaseTaps {
  Coord phase;
  std::vector<Index> taps;   // In the weights, in row-major order of their offsets.
  std::vector<Coord> cells;  // In a box.
};

std::vector<PhaseTaps> list_phases(const Sweep&);

// Lists where the steps of a box lie in the source or its tile, and where one phase of them lies in the target.
Index list_rows(const IntegerJob&, const Coord& phase, const Place& target, Coord steps, const Coord& source_steps,
                Index source_start, Index* sources, Index* targets);

class IntegerCall {
 public:
  IntegerCall(const IntegerJob&, void* const* buffers);

  // What some of the target's channels need, in whole vectors.
  struct Channels {
    Index first, count;
    std::int32_t* w_zero;
    float *multiplier, *bias;
  };
  static Channels room_for(Index count, Scratch&);
  void select(Channels&, Index first, Index count) const;

  // Turns rows of sums, `pitch` apart, into the results of the cells at `targets`.
  void finish(const Channels&, const std::int32_t* sums, Index pitch, const Index* targets, Index rows) const;

  const Byte* source;
  const std::int32_t* packed;
  int x_zero;  // After the flip.

 private:
  void store_floats(const Channels&, const std::int32_t* sums, Index pitch, const Index* targets, Index rows) const;

  const IntegerJob& job_;
  const std::int32_t* w_zero_ = nullptr;
  const float *multiplier_ = nullptr, *bias_ = nullptr;
  void* const* operands_;
  void* target_;
};

class IntegerMethod {
 public:
  virtual ~IntegerMethod() = default;
  virtual void pack(const Byte* w, std::int32_t* packed) const = 0;
  virtual void run(const IntegerCall&) const = 0;

  std::string name;
  Index packed_size = 0;
};

// Each keeps a reference to the job. Winograd's is null where it does not apply, or would be slower.
std::unique_ptr<IntegerMethod> plan_winograd_integers(const IntegerJob&, int threads);
std::unique_ptr<IntegerMethod> plan_dense_integers(const IntegerJob&, Blocks, int threads);
std::unique_ptr<IntegerMethod> plan_depthwise_integers(const IntegerJob&, int threads);

// Puts a weight at place `term` of a lane.
inline void set_term(std::int32_t& lane, Dot dot, Index term, int weight) {
  const int width = 32 / terms_of(dot);
  lane |= std::int32_t((std::uint32_t(weight) & ((1u << width) - 1)) << (term * width));
}

// Visits each row of a box with its number and the offset of its line in the source, or -1 if that lies in the padding.
template <class Visit>
SW_INLINE void for_each_line(const Layout& source, const Frame& frame, const Place& place, Visit&& visit) {
  Index row = 0;
  for_each_point(frame.rank - 1, frame.cells, [&](const Coord& at) SW_LAMBDA {
    Index line = place.image * source.image_stride;
    for (int a = 0; a < frame.rank - 1 && line >= 0; ++a) {
      const Index cell = place.origin[a] + at[a] * frame.step[a];
      line = cell < 0 || cell >= source.size[a] ? -1 : line + cell * source.stride[a];
    }
    visit(row++, line);
  });
}

}  // namespace stridewise
