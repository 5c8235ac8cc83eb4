#include <nlohmann/json.hpp>

#include "files/pickle.h"
#include "files/safetensors.h"
#include "files/strided.h"
#include "files/tokens.h"
#include "tools/testing/testing.h"

namespace ulpgate::testing {
namespace {

using namespace std::string_literals;

TEST(Json, ReadsWhatPythonAndWindowsWrite) {
  const Json read = parse_json(
      "\xef\xbb\xbf{\r\n\"a\": [Infinity, -Infinity, NaN, -1],\r\n\"b\": \"NaN \\\" Infinity\"}\r\n",
      "config");
  EXPECT_THAT(read["a"].get<std::vector<double>>(),
              ::testing::ElementsAre(kInfinity, -kInfinity, ::testing::IsNan(), -1));
  EXPECT_EQ(read["b"], "NaN \" Infinity");
}

TEST(Json, RejectsInputPastItsLimits) {
  const auto nested = [](std::size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(parse_json(nested(kMaxJsonDepth), "f").is_array());
  EXPECT_EQ(get_error_message([&] { parse_json(nested(kMaxJsonDepth + 1), "f"); }),
            "f: JSON is nested more than 64 deep");
  EXPECT_THAT(get_error_message([] { parse_json("[" + std::string(kMaxJsonItemCount, ',') + "]", "f"); }),
              HasSubstr("more than 2000000 items"));
  EXPECT_THAT(get_error_message([] { read_text_file("/dev/zero"); }),
              HasSubstr("is over 100000000 bytes long"));
}

TEST(Tokens, ParseIdenticallyInEveryEncoding) {
  const TemporaryDirectory directory;
  for (const char* text :
       {"[3, 0, 9]", "[[3,0,9]]", "\xef\xbb\xbf[3.0, 0, 9]\r\n", R"({"input_ids": [3, 0, 9]})", "3 0 9",
        "3\r\n0\r\n9\r\n", "\ufeff3,0,\t9,", "3.000e+00\n0\n9"}) {
    EXPECT_THAT(read_tokens(directory.write("tokens", text), 10), ::testing::ElementsAre(3, 0, 9)) << text;
  }
}

TEST(Tokens, AreRejectedWithTheCause) {
  const TemporaryDirectory directory;
  for (const auto& [text, cause] : {std::pair("[]"s, "is empty"),
                                    {"", "is empty"},
                                    {"[1, 10]", "token 1 is 10, outside the vocabulary"},
                                    {"[-1]", "token 0 is -1"},
                                    {"[1.5]", "not a token id"},
                                    {"[1e30]", "not a token id"},
                                    {"[true]", "not a token id"},
                                    {"hello", "\"hello\", not a token id"},
                                    {"nan\n1\n2", "token 0 is nan, not a token id"},
                                    {"[[1], [2]]", "has several lists"},
                                    {"[1, 2", "unbalanced brackets"},
                                    {"\xff\xfe[\0001\0]\0"s, "UTF-16"}}) {
    EXPECT_THAT(
        get_error_message([&, &contents = text] { read_tokens(directory.write("t.json", contents), 10); }),
        AllOf(HasSubstr("t.json: "), HasSubstr(cause)));
  }
  EXPECT_THAT(get_error_message([] { check_tokens(std::vector<Index>(kMaxPromptLength + 1), 1, "t"); }),
              HasSubstr("the limit is 16777216"));
}

TEST(OutputFile, IsWrittenAtomically) {
  const TemporaryDirectory directory;
  const std::filesystem::path path = directory.write("out", "old");
  OutputFile(path).write("unfinished");
  EXPECT_EQ(read_text_file(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory / ""), {}), 1);
  EXPECT_THAT(get_error_message([&] { OutputFile(path).require_space(Index{1} << 60); }),
              HasSubstr("but the disk has"));
  EXPECT_THAT(get_error_message([] { write_text_file("/dev/null", ""); }),
              HasSubstr("is not a regular file"));
}

TEST(Safetensors, ReadsDataThatIsNotAligned) {
  const TemporaryDirectory directory;
  const std::string header = R"({"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}} )";
  ASSERT_EQ(header.size() % 2, 1U);
  EXPECT_EQ(read_safetensors(directory.write("x", make_safetensors_bytes(header, "\0\0\xc0\x3f"s)))
                .at("x")
                .read()
                .get(0, 0),
            1.5);
}

Pickle parse_pickle(std::string_view bytes) {
  ByteReader in(bytes);
  return read_pickle(in);
}

TEST(Pickle, RejectsCodeAndMalformedOpcodes) {
  EXPECT_THROW(parse_pickle("\x80\x02"
                            "cos\nsystem\nX\x02\0\0\0ls\x85R."s),
               ForbiddenName);
  EXPECT_THROW(parse_pickle("\x80\x04\x8c\x08"
                            "builtins\x8c\x04"
                            "eval\x93."s),
               ForbiddenName);
  for (const std::string& pickle :
       {""s, "."s, "}K"s, "t."s, "h\x01."s, "}X\xff\xff\xff\x7f"s, "}}R."s, std::string(3'000'000, '(')}) {
    EXPECT_THROW(parse_pickle(pickle), Error);
  }
}

TEST(Strides, GiveRowMajorOrderAndStayInside) {
  const Tensor storage = Tensor::from_matrix("s", {8}, make_row(Format::fp32, {0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_TRUE(has_same_bits(Matrix::of(Format::fp32, std::array{1.0, 4.0, 2.0, 5.0, 3.0, 6.0}, 3),
                            make_strided_view(storage, "t", "F32", {3, 2}, {1, 3}, 1).read()));
  EXPECT_THAT(get_error_message([&] { make_strided_view(storage, "t", "F32", {3, 2}, {1, 3}, 3); }),
              HasSubstr("expected 36 bytes, found 32"));
  EXPECT_THAT(
      get_error_message([&] { make_strided_view(storage, "t", "F32", {1 << 30, 1 << 10}, {0, 0}, 0); }),
      HasSubstr("repeats"));
}

TEST(Shapes, AreRejectedJustPastTheirLimits) {
  EXPECT_NO_THROW(check_shape(Shape(16, 1), "t"));
  EXPECT_EQ(get_error_message([] { check_shape(Shape(17, 1), "t"); }), "t: has more than 16 axes");
  EXPECT_NO_THROW(check_shape({1 << 25, 1 << 25}, "t"));
  EXPECT_THAT(get_error_message([] { check_shape({1 << 25, (1 << 25) + 1}, "t"); }),
              HasSubstr("2^50 elements"));
}

}  // namespace
}  // namespace ulpgate::testing
