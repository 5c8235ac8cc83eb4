#pragma once

namespace ulpgate {

// One visitor from a lambda for each alternative of a variant.
template <typename... Cases>
struct Visitor : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Visitor(Cases...) -> Visitor<Cases...>;

}  // namespace ulpgate
