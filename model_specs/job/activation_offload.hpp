#pragma once

namespace memplan {

// What autograd saves for backward waits in pinned memory. The fields are the habits of its releases.
struct ActivationOffload {
  bool uses_stream = true;           // The copies then overlap the work, and a few tensors stay for longer.
  bool spares_weights = true;        // A linear layer saves a view of its weight, which is otherwise sent off too.
  bool keeps_repeated = true;        // A tensor that is saved a second time stays on the device.
  bool remembers_addresses = false;  // So does a new tensor in the place of one that was sent off.
  bool compacts_views = true;
  bool compacts_broadcasts = false;  // SDPA's mask then gets a copy for each head.
};

}  // namespace memplan
