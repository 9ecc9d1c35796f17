#pragma once

// The list of the files that define, launch and check ops.

#include "engine/ops/activate.hpp"
#include "engine/ops/add.hpp"
#include "engine/ops/add_squares.hpp"
#include "engine/ops/attention.hpp"
#include "engine/ops/column_sum.hpp"
#include "engine/ops/copy.hpp"
#include "engine/ops/cross_entropy.hpp"
#include "engine/ops/dropout.hpp"
#include "engine/ops/embedding.hpp"
#include "engine/ops/multiply.hpp"
#include "engine/ops/norm.hpp"
#include "engine/ops/product.hpp"
#include "engine/ops/rotary.hpp"
#include "engine/ops/split.hpp"
#include "engine/ops/update.hpp"
#include "engine/ops/zero.hpp"
