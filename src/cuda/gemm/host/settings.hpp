// Reading and writing the ",name=value" settings that follow a tile in a variant's name.
#pragma once

#include <charconv>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tilewright::cuda {

template <class Config>
struct Setting {
  std::string_view name;
  std::string_view alias;  ///< This shorter name is read too, but never written.
  int Config::* member;
  int least, most;
};

/// Settings that have their default value are left out.
template <class Config>
std::string print_settings(const Config& config, std::span<const Setting<Config>> settings) {
  std::string text;
  for (const Setting<Config>& setting : settings) {
    if (config.*setting.member == Config{}.*setting.member) continue;
    text.append(",").append(setting.name).append("=").append(std::to_string(config.*setting.member));
  }
  return text;
}

/// Applies one "name=value". Throws std::invalid_argument.
template <class Config>
void parse_setting(Config& config, std::string_view text, std::span<const Setting<Config>> settings) {
  const size_t equals = text.find('=');
  const std::string_view name = text.substr(0, equals);
  for (const Setting<Config>& setting : settings) {
    if (equals == std::string_view::npos || (name != setting.name && name != setting.alias)) continue;
    int& value = config.*setting.member;
    const auto [end, error] = std::from_chars(text.data() + equals + 1, text.data() + text.size(), value);
    if (error == std::errc{} && end == text.data() + text.size() && value >= setting.least && value <= setting.most)
      return;
  }
  throw std::invalid_argument("'" + std::string(text) + "' is not a valid setting");
}

/// `text` is empty, or starts with a comma.
template <class Config>
void parse_settings(Config& config, std::string_view text, std::span<const Setting<Config>> settings) {
  while (!text.empty()) {
    const size_t end = std::min(text.find(',', 1), text.size());
    parse_setting(config, text.substr(1, end - 1), settings);
    text.remove_prefix(end);
  }
}

}  // namespace tilewright::cuda
