#include "kernels/norm.h"

#include "kernels/moments.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

Index count_sets(const Epilogue& epilogue) { return epilogue.norm == Norm::group ? epilogue.batch : 1; }
Index pixels_per_set(const Epilogue& epilogue) {
  return epilogue.batch * epilogue.y.input * epilogue.x.input / count_sets(epilogue);
}
Index group_size(const Epilogue& epilogue) { return epilogue.channels / epilogue.groups; }

// Adds the peers' sums to ours, and returns the number of values that each group's sums then cover.
double include_peers(const Epilogue& epilogue, const EpilogueTensors& tensors, std::vector<SumPair>& sums) {
  const double count = pixels_per_set(epilogue) * group_size(epilogue);
  if (!tensors.peers) return count;
  std::vector<double> values{count};
  for (const SumPair& sum : sums) values.push_back(sum.first), values.push_back(sum.second);
  tensors.peers->all_reduce(*tensors.peers, values);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = {values[2 * i + 1], values[2 * i + 2]};
  return values[0];
}

}  // namespace

void measure_statistics(const Epilogue& epilogue, const EpilogueTensors& tensors) {
  const Index entries = count_sets(epilogue) * epilogue.groups;
  float *means = tensors.statistics, *variances = means + entries;
  if (epilogue.norm == Norm::running) {
    std::copy_n(tensors.running_mean, entries, means);
    std::copy_n(tensors.running_variance, entries, variances);
    return;
  }
  const auto* const known = reinterpret_cast<const SumPair*>(tensors.moments);
  auto sums = known ? std::vector(known, known + epilogue.channels)
                    : sum_powers(count_sets(epilogue), pixels_per_set(epilogue), epilogue.channels, tensors.input);
  const Index members = group_size(epilogue);
  const double count = include_peers(epilogue, tensors, sums);
  for (Index entry = 0; entry < entries; ++entry) {
    double sum = 0, squares = 0;
    for (Index c = entry * members; c < (entry + 1) * members; ++c) sum += sums[c].first, squares += sums[c].second;
    const double mean = sum / count, variance = std::max(squares / count - mean * mean, 0.0);
    means[entry] = static_cast<float>(mean);
    variances[entry] = static_cast<float>(variance);
    if (!tensors.running_mean) continue;
    const auto blend = [&](float& running, double value) {
      running = static_cast<float>((1 - epilogue.momentum) * running + epilogue.momentum * value);
    };
    blend(tensors.running_mean[entry], mean);
    blend(tensors.running_variance[entry], variance * count / (count - 1));
  }
}

Normaliser::Normaliser(const Epilogue& epilogue, const EpilogueTensors& tensors)
    : epilogue_(epilogue),
      tensors_(tensors),
      sets_(count_sets(epilogue)),
      stride_(round_up(epilogue.channels, 16)),
      storage_(sets_ * kRows * stride_ + 16),
      table_(storage_.data() + -reinterpret_cast<std::uintptr_t>(storage_.data()) % 64 / sizeof(float)) {
  if (epilogue.norm == Norm::none) {
    std::fill_n(&at(0, kScale, 0), stride_, 1.f);
    return;
  }
  const Index members = group_size(epilogue);
  for (Index set = 0; set < sets_; ++set) {
    for (Index group = 0; group < epilogue.groups; ++group) {
      const double inverse = inverse_deviation(set, group);
      for (Index c = group * members; c < (group + 1) * members; ++c) {
        at(set, kMean, c) = tensors.statistics[set * epilogue.groups + group];
        at(set, kScale, c) = static_cast<float>(weight(c) * inverse);
        at(set, kShift, c) = tensors.bias ? tensors.bias[c] : 0;
      }
    }
  }
}

double Normaliser::inverse_deviation(Index set, Index group) const {
  return 1 / std::sqrt(tensors_.statistics[(sets_ + set) * epilogue_.groups + group] + epilogue_.epsilon);
}

Coefficients Normaliser::of_set(Index set) const {
  const auto row = [&](Row which) { return table_ + (set * kRows + which) * stride_; };
  return {row(kMean), row(kScale), row(kShift), row(kOffset), row(kVarianceTerm)};
}

void Normaliser::absorb_gradient_sums(std::span<const SumPair> sums, const EpilogueGradients& gradients) {
  const Index members = group_size(epilogue_);
  // The parameters' gradients stay this worker's own, since they are added up later with all the others.
  std::vector<SumPair> totals(sums.begin(), sums.end());
  const double count = include_peers(epilogue_, tensors_, totals);
  std::vector<SumPair> of_parameters(epilogue_.channels);
  for (Index set = 0; set < sets_; ++set) {
    for (Index group = 0; group < epilogue_.groups; ++group) {
      const double inverse = inverse_deviation(set, group);
      const Range channels{group * members, (group + 1) * members};
      SumPair weighted;
      for (Index c = channels.begin; c < channels.end; ++c) {
        const SumPair &sum = sums[set * epilogue_.channels + c], &total = totals[set * epilogue_.channels + c];
        weighted.first += weight(c) * total.first;
        weighted.second += weight(c) * total.second;
        of_parameters[c].first += sum.first;
        of_parameters[c].second += sum.second * inverse;
      }
      if (epilogue_.norm == Norm::running) continue;  // fixed statistics pass no gradient on
      for (Index c = channels.begin; c < channels.end; ++c) {
        at(set, kOffset, c) = static_cast<float>(-weighted.first * inverse / count);
        at(set, kVarianceTerm, c) = static_cast<float>(-weighted.second * inverse * inverse * inverse / count);
      }
    }
  }
  for (Index c = 0; c < epilogue_.channels; ++c) {
    if (gradients.bias) gradients.bias[c] = static_cast<float>(of_parameters[c].first);
    if (gradients.weight) gradients.weight[c] = static_cast<float>(of_parameters[c].second);
  }
}

}  // namespace fulltilt::FULLTILT_ISA
