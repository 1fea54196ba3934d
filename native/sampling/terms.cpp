#include "sampling/terms.h"

#include "runtime/memory.h"

namespace stridewise {
namespace {

class PlanarChannels final : public Kernel {
 public:
  PlanarChannels(KernelPtr inner, const Images& planar, Index source_batch, Index target_batch, int threads)
      : inner_(inner),
        element_(planar.element),
        channels_(planar.lead),
        source_batch_(source_batch),
        target_batch_(target_batch),
        threads_(threads) {
    algorithm = inner->algorithm + "_interleaved", flushes_subnormals = inner->flushes_subnormals;
    input_bytes = inner->input_bytes, output_bytes = inner->output_bytes;
  }

  void run(void* const* buffers) const override {
    const Block source(input_bytes[0]), target(output_bytes[0]);
    std::vector<void*> moved(buffers, buffers + input_bytes.size() + 1);
    moved.front() = source.data(), moved.back() = target.data();
    const Index size = size_of(element_), line = channels_ * size;
    transpose(buffers[0], source.data(), source_batch_, channels_, input_bytes[0] / source_batch_ / line);
    inner_->run(moved.data());
    transpose(target.data(), buffers[input_bytes.size()], target_batch_, output_bytes[0] / target_batch_ / line,
              channels_);
  }

 private:
  void transpose(void* from, void* to, Index batch, Index rows, Index columns) const {
    const Index size = size_of(element_), whole = rows * columns * size;
    convert({static_cast<char*>(from), element_, {whole, size, columns * size}},
            {static_cast<char*>(to), element_, {whole, rows * size, size}}, {batch, columns, rows}, threads_);
  }

  KernelPtr inner_;
  Element element_;
  Index channels_, source_batch_, target_batch_;
  int threads_;
};

}  // namespace

ChannelShares::ChannelShares(const Images& images, int threads) {
  const Index wanted = ceil_div(threads, images.batch), line = tuning::kCacheLineBytes / size_of(images.element);
  lead = ceil_div(images.lead, wanted), lead_shares = ceil_div(images.lead, lead);
  // Whole cache lines, which are also whole vectors: a channel's arithmetic does not depend on its share.
  trail = round_up(ceil_div(images.trail, ceil_div(wanted, lead_shares)), line);
  trail_shares = ceil_div(images.trail, trail);
}

std::optional<Images> interleaved(const Images& images, double terms) {
  const bool repays = images.lead >= tuning::sampling::kInterleavedChannels &&
                      terms >= tuning::sampling::kInterleavedTerms * double(images.batch * images.cells());
  if (images.trail > 1 || !repays) return std::nullopt;
  return Images{images.element, images.batch, 1, images.lead, images.sizes};
}

KernelPtr with_planar_channels(KernelPtr inner, const Images& planar, Index source_batch, Index target_batch,
                               int threads) {
  return std::make_shared<PlanarChannels>(inner, planar, source_batch, target_batch, threads);
}

}  // namespace stridewise
