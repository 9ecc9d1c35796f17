#include "kernels/cuda/update.cuh"

namespace zt::cuda {
namespace {

struct UpdatedRows {
  Matrix master, weights, gradient, first_moment, second_moment;
  RandomRounding rounding;

  explicit UpdatedRows(const UpdateArgs& args)
      : master(as_row(args.master)),
        weights(as_row(args.weights)),
        gradient(as_row(args.gradient)),
        first_moment(as_row(args.first_moment)),
        second_moment(as_row(args.second_moment)),
        rounding(args.rounding) {}

  __device__ void store_weights(Place place, const Pack& values) const {
    store(master, place, values);
    if (weights) store(weights, place, values);
  }
};

struct AdamwStep : UpdatedRows {
  AdamwCoefficients with;

  __device__ void operator()(Place place) const {
    Pack values = load(master, place);
    Pack first = load(first_moment, place);
    Pack second = load(second_moment, place);
    const Pack gradients = load(gradient, place);
    for_each_element([&](int i) { values[i] = adamw_update(with, values[i], gradients[i], first[i], second[i]); });
    round_moments(rounding, first_moment.dtype, place, first, second);
    store(first_moment, place, first);
    store(second_moment, place, second);
    store_weights(place, values);
  }
};

struct SgdStep : UpdatedRows {
  SgdCoefficients with;

  __device__ void operator()(Place place) const {
    Pack values = load(master, place);
    Pack buffer = load_optional(first_moment, place);
    const Pack gradients = load(gradient, place);
    for_each_element([&](int i) { values[i] = sgd_update(with, values[i], gradients[i], buffer[i]); });
    Pack unused;
    round_moments(rounding, first_moment.dtype, place, buffer, unused);
    if (first_moment) store(first_moment, place, buffer);
    store_weights(place, values);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const AdamwArgs& args) {
  for_each_pack(queue, 1, args.master.count, AdamwStep{UpdatedRows(args), adamw_coefficients(args)});
}

template <>
void run(const Queue& queue, const SgdArgs& args) {
  for_each_pack(queue, 1, args.master.count, SgdStep{UpdatedRows(args), sgd_coefficients(args)});
}

}  // namespace zt::cuda
