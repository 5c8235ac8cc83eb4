// Attention's three operators, the loss and the recurrence.

#include <ranges>

#include "kernels/cuda/engine.h"
#include "kernels/fp64_loss.h"

namespace ulpgate {
namespace cuda {
namespace {

HeadLayout to_layout(const Attention& attention) {
  const bool is_ordered = attention.unordered_keys == 0;
  const Index end = attention.visible(0).end;
  return {attention.heads,
          attention.head_size,
          attention.keys().size(),
          {is_ordered ? end - 1 - attention.window : 0, end},
          is_ordered};
}

kernels::RowLosses compute_row_losses(const Engine& engine, const Matrix& logits,
                                      std::span<const Index> targets) {
  const Matrix x = engine.to_device(logits);
  const Matrix indices = engine.to_device(targets);
  const Matrix losses = engine.allocate(Format::fp64, 1, x.rows());
  const int team_size = choose_team_size(x.rows(), x.cols());
  engine.stream->launch(ComputeRowLosses{to_view(x), indices.at(0), to_view(losses)}, x.rows(), team_size);
  return {losses.to_host().values(0), bound_team_exponentials(x.cols(), team_size)};
}

}  // namespace
}  // namespace cuda

using cuda::to_view;

Matrix Cuda::query_key(Format format, const Matrix& q, const Matrix& k, const Attention& attention) const {
  const Matrix queries = engine_->to_device(q);
  const Matrix keys = engine_->to_device(k);
  const Matrix scores = engine_->allocate(format, q.rows(), attention.heads * attention.keys().size());
  engine_->stream->launch(
      cuda::QueryKeyDots{to_view(queries), to_view(keys), to_view(scores), cuda::to_layout(attention)},
      scores.size(), cuda::choose_team_size(scores.size(), attention.head_size / cuda::Packet::kLength));
  return cuda::deliver(scores, std::array{q, k});
}

Matrix Cuda::softmax(Format format, const Matrix& scores, const Attention& attention) const {
  const Matrix x = engine_->to_device(scores);
  const Matrix y = engine_->allocate(format, x.rows(), x.cols());
  const Index key_count = attention.keys().size();
  const Index item_count = x.rows() * attention.heads;
  const std::vector<Index> undecided =
      engine_->launch_and_list(cuda::ComputeSoftmax{to_view(x), to_view(y), cuda::to_layout(attention)},
                               item_count, cuda::choose_team_size(item_count, key_count));
  for (const Index item : cuda::list_runs(undecided, key_count)) {
    const Index row = item / attention.heads;
    const Range cols = attention.visible(row).shifted(item % attention.heads * key_count);
    const auto select = [&](const Matrix& matrix) {
      return matrix.slice_rows(get_block(row, 1)).slice_cols(cols);
    };
    select(y).copy_from(
        engine_->cpu.softmax(format, select(scores).to_host(), Attention::unordered(1, cols.size())));
  }
  return cuda::deliver(y, {&scores, 1});
}

Matrix Cuda::context(Format format, const Matrix& probs, const Matrix& v, const Attention& attention) const {
  const Matrix probabilities = engine_->to_device(probs);
  const Matrix values = engine_->to_device(v);
  const Matrix y = engine_->allocate(format, probs.rows(), attention.heads * attention.head_size);
  // Neighbouring teams read neighbouring values, so a team is only as large as filling the GPU requires.
  constexpr Index kThreadCount = 1 << 18;
  const int team_size = cuda::choose_team_size(
      y.size(), std::min(attention.keys().size() / 4, kThreadCount / std::max<Index>(1, y.size())));
  engine_->stream->launch(
      cuda::ContextDots{to_view(probabilities), to_view(values), to_view(y), cuda::to_layout(attention)},
      y.size(), team_size);
  return cuda::deliver(y, std::array{probs, v});
}

Matrix Cuda::wkv(const Recurrence& inputs, Matrix& state) const {
  const std::array given = {inputs.key, inputs.value, inputs.decay, inputs.receptance, inputs.bonus, state};
  std::array on_device = given;
  for (Matrix& x : on_device) x = engine_->to_device(x);
  const auto& [key, value, decay, receptance, bonus, initial_state] = on_device;
  const Matrix y = receptance.empty() ? Matrix() : engine_->allocate(Format::fp32, key.rows(), key.cols());
  const Matrix final_state = engine_->allocate(Format::fp32, key.cols(), inputs.head_size);
  const Matrix scratch = engine_->allocate(Format::fp32, key.cols(), 2 * inputs.head_size);
  engine_->stream->launch(
      cuda::RunRecurrence{to_view(key), to_view(value), to_view(decay), to_view(receptance), to_view(bonus),
                          to_view(initial_state), to_view(final_state), to_view(y), to_view(scratch)},
      key.cols(), cuda::choose_team_size(key.cols(), inputs.head_size));
  state = cuda::deliver(final_state, given);
  return cuda::deliver(y, given);
}

std::unique_ptr<LossSum> Cuda::loss(int attempt) const {
  if (attempt == 1) ++engine_->cpu_result_count;
  if (attempt > 0) return engine_->cpu.loss(attempt);
  return std::make_unique<kernels::Fp64Loss>(
      [engine = engine_](const Matrix& logits, std::span<const Index> targets) {
        return cuda::compute_row_losses(*engine, logits, targets);
      });
}

}  // namespace ulpgate
