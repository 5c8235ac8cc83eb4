#include "conformance/interpreters/plain_operators.h"

namespace ulpgate::plain {

template class PlainOperators<float>;
template class PlainOperators<double>;

}  // namespace ulpgate::plain
