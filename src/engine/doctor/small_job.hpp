#pragma once

#include "engine/job.hpp"

namespace zt {

/// Random tokens. Where rows are packed, each has up to 4 examples, of which only the later tokens are labelled.
/// With `pairs`, it has so many of those instead.
std::shared_ptr<Dataset> made_up_rows(std::int64_t length, std::int64_t vocab_size, bool packed,
                                      std::int64_t pairs = 0);

/// The job on its own ranks, with its layout, dtype and switches, but a tiny model of its family, a random start, and
/// made-up rows that are packed if its own are. It takes a few steps, in each of which the update is in proportion to
/// the gradient.
Job shrink_job(const Job& real);

/// What `small` should come to: the same steps by one CPU process, in fp32, with LibTorch's own ops under autograd.
Job plain_job(const Job& small);

}  // namespace zt
