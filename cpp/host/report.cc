#include "host/report.h"

#include "host/index.h"
#include "host/offsets.h"

namespace jax_aclnn {

Finding::Finding(const Call& call)
    : place(call.Operand("finding")),
      value(call.Operand("value")),
      zero(call.Result("zero")),
      subject(call.Choice("subject", kSubjectNames).value),
      bound(call.Integer("bound")) {
  if (subject == Subject::kFeatureIndex || subject == Subject::kFeatureOffsets) {
    features = call.Text("features");
  }
  Require(place.rank == 1 && place.size() > (features ? 2 : 0) && value.size() == 1,
          "a finding and its value");
}

bool Finding::IsFault() const { return IdsOf(place)[0] != 0; }

void Finding::Throw() const {
  const Ids numbers = IdsOf(place);
  std::vector<int64_t> coordinates;
  for (int64_t i = features ? 3 : 1; i < place.size(); ++i) {
    if (numbers[i] >= 0) coordinates.push_back(numbers[i]);
  }
  std::string position = DescribeCoordinates(coordinates);
  if (subject == Subject::kRows) {
    const bool is_finite = IdsOf(value)[0] == static_cast<int64_t>(RowFault::kPastTheRange);
    const std::string past = bound == 8 ? "past the range of float32" : "past the range of float16";
    throw std::invalid_argument("row " + position + " of the table is " +
                                (is_finite ? past : "not finite"));
  }
  if (features) position += OfFeature(*features, numbers[1]);
  const int64_t size = features ? numbers[2] : bound;
  if (subject == Subject::kOffsets || subject == Subject::kFeatureOffsets) {
    ThrowBadOffset(IdsOf(value)[0], position, size);
  }
  ThrowOutOfRange(value, 0, position, size);
}

}  // namespace jax_aclnn
