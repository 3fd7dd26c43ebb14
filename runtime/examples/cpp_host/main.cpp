// Runs a model from `ecam export --screen` without Python.
//
// Usage: ecam_host SCREEN.onnx FRAME.bin HEATMAP.bin
//
// Reads one raw RGB screen from FRAME.bin, prints the reason code and the score, and writes the heatmap to HEATMAP.bin
// as raw float32 values.

#include <fstream>
#include <iostream>
#include <openvino/openvino.hpp>
#include <stdexcept>
#include <string>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: ecam_host SCREEN.onnx FRAME.bin HEATMAP.bin");
  const std::string model_path = argv[1], frame_path = argv[2], heatmap_path = argv[3];
  ov::Core core;
  // OpenVINO defaults to bf16 on CPUs that support it, which is not precise enough for the graph's resize step.
  auto model = core.compile_model(model_path, "CPU", ov::hint::inference_precision(ov::element::f32));
  auto request = model.create_infer_request();

  // In an endoscopy processor, repeat the rest for each frame, and copy the capture card's buffer into this tensor.
  ov::Tensor screen = request.get_tensor("frames");
  std::ifstream frame_file(frame_path, std::ios::binary);
  if (!frame_file.read(static_cast<char*>(screen.data()), screen.get_byte_size()) || frame_file.peek() != EOF)
    throw std::runtime_error(frame_path + " must be a readable file of exactly " +
                             std::to_string(screen.get_byte_size()) +
                             " bytes: one RGB screen of the size that the model was exported for");
  request.infer();

  // Check the reason code first. If it is not 0, the score is NaN, which never reaches a threshold and so would be
  // mistaken for a negative result.
  int reason_code = *request.get_tensor("reason").data<int32_t>();
  std::cout << reason_code << ' ' << *request.get_tensor("score").data<float>() << '\n';
  ov::Tensor heatmap = request.get_tensor("heatmap");
  std::ofstream heatmap_file(heatmap_path, std::ios::binary);
  if (!heatmap_file.write(static_cast<char*>(heatmap.data()), heatmap.get_byte_size()).flush())
    throw std::runtime_error("cannot write the heatmap to " + heatmap_path);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
