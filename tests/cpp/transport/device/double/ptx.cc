#include "transport/device/double/ptx.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <sstream>

#include "support/reference.h"
#include "transport/device/double/streams.h"

namespace gpu_double {
namespace {

using Bits = std::uint64_t;
using Registers = std::map<std::string, Bits>;
using roundel::DType;

float as_float(Bits bits) { return std::bit_cast<float>(static_cast<std::uint32_t>(bits)); }
double as_double(Bits bits) { return std::bit_cast<double>(bits); }
Bits bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
Bits bits_of(double value) { return std::bit_cast<Bits>(value); }
Bits low_half(Bits bits) { return bits & 0xFFFFFFFF; }

Bits to_float16(Bits single) {
  const auto bytes = roundel::test::encode(
      DType::kFloat16, {roundel::test::represent(DType::kFloat16, as_float(single))});
  Bits half = 0;
  std::memcpy(&half, bytes.data(), bytes.size());
  return half;
}

Bits from_float16(Bits half) {
  return bits_of(static_cast<float>(roundel::test::decode(DType::kFloat16, &half, 1)[0]));
}

Bits compute(const std::string& opcode, Bits a, Bits b, Bits c) {
  if (opcode.starts_with("mov.") || opcode.starts_with("ld.param.")) return a;
  if (opcode == "cvt.u64.u32") return low_half(a);
  if (opcode == "mad.wide.u32") return low_half(a) * low_half(b) + c;
  if (opcode == "mad.lo.u64") return a * b + c;
  if (opcode == "setp.ge.u64") return static_cast<Bits>(a >= b);
  if (opcode == "setp.nan.f32")
    return static_cast<Bits>(std::isunordered(as_float(a), as_float(b)));
  if (opcode == "shl.b32") return low_half(a << b);
  if (opcode == "shr.u32") return low_half(a) >> b;
  if (opcode == "and.b32") return a & b;
  if (opcode == "add.u32") return low_half(a + b);
  if (opcode == "mul.rn.f32") return bits_of(as_float(a) * as_float(b));
  if (opcode == "mul.rn.f64") return bits_of(as_double(a) * as_double(b));
  if (opcode == "cvt.rn.f32.f64") return bits_of(static_cast<float>(as_double(a)));
  if (opcode == "cvt.f64.f32") return bits_of(static_cast<double>(as_float(a)));
  if (opcode == "cvt.rn.f16.f32") return to_float16(a);
  if (opcode == "cvt.f32.f16") return from_float16(a);
  misuse(opcode.c_str());
}

void run_thread(const Kernel& kernel, Registers& registers) {
  for (const auto& [guard, opcode, operands] : kernel.code) {
    if (!guard.empty() && registers.at(guard) == 0) continue;
    if (opcode == "ret") return;
    const auto value = [&, &names = operands](std::size_t index) -> Bits {
      if (index >= names.size()) return 0;
      const std::string& name = names[index];
      return std::isdigit(name[0]) != 0 ? std::stoull(name, nullptr, 0) : registers.at(name);
    };
    const auto memory = [&](std::size_t index) {
      return on_host(std::bit_cast<void*>(value(index)));
    };
    const std::size_t bytes = std::stoul(opcode.substr(opcode.size() - 2)) / 8;
    Bits bits = 0;
    if (opcode.starts_with("st.")) {
      bits = value(1);
      std::memcpy(memory(0), &bits, bytes);
      continue;
    }
    if (opcode.starts_with("ld.") && !opcode.starts_with("ld.param.")) {
      std::memcpy(&bits, memory(1), bytes);
    } else {
      bits = compute(opcode, value(1), value(2), value(3));
    }
    registers[operands[0]] = bits;
  }
}

std::vector<std::string> words_of(std::string text) {
  std::ranges::replace_if(
      text, [](char each) { return std::strchr(",()[]@", each) != nullptr; }, ' ');
  std::istringstream input(text);
  std::vector<std::string> words;
  for (std::string word; input >> word;) words.push_back(word);
  return words;
}

}  // namespace

Kernel parse_kernel(std::string_view module, const std::string& name) {
  Kernel kernel;
  const std::size_t entry = module.find(".entry " + name + "(");
  if (entry == std::string_view::npos) return kernel;
  const std::size_t open = module.find('{', entry);
  const auto heading = words_of(std::string(module.substr(entry, open - entry)));
  for (std::size_t index = 0; index < heading.size(); ++index) {
    if (heading[index] == ".param") kernel.parameters.push_back(heading.at(index + 2));
  }
  std::istringstream body(std::string(module.substr(open + 1, module.find('}', open) - open - 1)));
  for (std::string statement; std::getline(body, statement, ';');) {
    const std::vector<std::string> words = words_of(statement);
    if (words.empty() || words[0] == ".reg") continue;
    const int guarded = words[0].starts_with('%') ? 1 : 0;
    kernel.code.push_back(
        {guarded != 0 ? words[0] : "", words[guarded], {words.begin() + guarded + 1, words.end()}});
  }
  return kernel;
}

void run_kernel(const Kernel& kernel, const std::vector<Bits>& arguments, unsigned blocks,
                unsigned threads) {
  Registers registers;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    registers[kernel.parameters[index]] = arguments[index];
  }
  for (unsigned block = 0; block < blocks; ++block) {
    for (unsigned thread = 0; thread < threads; ++thread) {
      registers["%ctaid.x"] = block;
      registers["%tid.x"] = thread;
      run_thread(kernel, registers);
    }
  }
}

}  // namespace gpu_double
