// Seeded calls of the row operations, checked against loops in double. Each returns how many algos it ran.
#pragma once

#include "model/operations.hpp"

namespace tilewright::model {

/// Rows of one chunk up to more than a team holds, in any layout, with and without each operand.
int check_rms_norm(const Subject& subject, unsigned seed);

/// Channels come first or last, in whole chunks or not, and their mean is far from zero.
int check_group_norm(const Subject& subject, unsigned seed);

/// The heads are whole chunks, and lie as a product leaves them.
int check_rotary(const Subject& subject, unsigned seed);

/// Many of the logits are equal.
int check_top_k(const Subject& subject, unsigned seed);

}  // namespace tilewright::model
