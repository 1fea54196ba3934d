// Max pooling and nearest resizing of codes, from tables of cells.
#include "quantized/codes.h"
#include "runtime/threads.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

class Greatest final : public Kernel {
 public:
  Greatest(Index outer, const std::vector<CellTable>& axes, Index inner, bool is_signed, int threads)
      : axes_(axes), rank_(int(axes.size())), inner_(inner), is_signed_(is_signed), rows_(outer) {
    algorithm = "int8-greatest";
    strides_ = dense_strides(rank_, values_of(axes, &CellTable::size), inner);
    taps_ = values_of(axes, &CellTable::taps);
    for (int a = 0; a < rank_; ++a) {
      outs_[a] = std::ssize(axes[a].cells) / axes[a].taps;
      table_bytes += std::ssize(axes[a].cells) * Index(sizeof(Index));
    }
    rows_ *= volume(rank_ - 1, outs_);
    input_bytes = {outer * axes[0].size * strides_[0]}, output_bytes = {rows_ * outs_[rank_ - 1] * inner};
    threads_ = threads_for(double(output_bytes[0]) * double(volume(rank_, taps_) + 2) / kVectorBytes, threads);
  }

  void run(void* const* buffers) const override { is_signed_ ? run_as<std::int8_t>(buffers) : run_as<Byte>(buffers); }

 private:
  template <class Code>
  void run_as(void* const* buffers) const {
    const CellTable& across = axes_.back();
    const Index width = outs_[rank_ - 1], line = across.size * inner_, lines = volume(rank_ - 1, taps_);
    const Index height = even_piece(rows_, tuning::threads::kTaskElements / (width * inner_));
    parallel_for(ceil_div(rows_, height), threads_, [&](Index task) {
      Scratch scratch;
      Code* const merged = scratch.take<Code>(lines > 1 ? line : 0);
      const Code** const sources = scratch.take<const Code*>(std::max(lines, across.taps));
      const Span rows = piece(task, height, rows_);
      for (Index row = rows.begin; row < rows.end; ++row) {
        Coord at{};
        Index image = row, count = 0;
        for (int a = rank_ - 2; a >= 0; image /= outs_[a--]) at[a] = image % outs_[a];
        for_each_point(rank_ - 1, taps_, [&](const Coord& tap) {
          Index offset = image * axes_[0].size * strides_[0];
          for (int a = 0; a < rank_ - 1; ++a) offset += axes_[a].cells[at[a] * taps_[a] + tap[a]] * strides_[a];
          sources[count++] = static_cast<const Code*>(buffers[0]) + offset;
        });
        if (lines > 1) take_greatest(sources, lines, merged, line);
        const Code* const from = lines > 1 ? merged : sources[0];
        Code* to = static_cast<Code*>(buffers[1]) + row * width * inner_;
        const Index* cell = across.cells.data();
        for (Index o = 0, taps = across.taps, inner = inner_; o < width; ++o, to += inner) {
          for (Index t = 0; t < taps; ++t) sources[t] = from + *cell++ * inner;
          take_greatest(sources, taps, to, inner);
        }
      }
    });
  }

  template <class Code>
  static SW_INLINE void take_greatest(const Code* const* sources, Index count, Code* to, Index size) {
    const auto cover = [&]<int Bytes>() SW_LAMBDA {
      for (Index next = 0; next < size; next += Bytes) {
        const Index i = std::min(next, size - Bytes);
        auto most = load<Bytes>(sources[0] + i);
        for (Index s = 1; s < count; ++s) most = at_least(most, load<Bytes>(sources[s] + i));
        store(to + i, most);
      }
    };
    if (size >= kVectorBytes) return cover.template operator()<kVectorBytes>();
    size >= 16 ? cover.template operator()<16>() : cover.template operator()<1>();
  }

  std::vector<CellTable> axes_;
  int rank_;
  Index inner_;
  bool is_signed_;
  Index rows_;
  Coord strides_, taps_, outs_{};
  int threads_;
};

}  // namespace

KernelPtr plan_greatest(Index outer, const std::vector<CellTable>& axes, Index inner, bool is_signed,
                        const Options& options) {
  return std::make_shared<Greatest>(outer, axes, inner, is_signed, options.threads);
}

}  // namespace stridewise
