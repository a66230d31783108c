// A chat in a terminal: swift run --package-path examples/swift-chat swift-chat MODEL

import Foundation
import MLXQ

func write(_ text: String, to file: FileHandle = .standardOutput) {
  file.write(Data(text.utf8))
}

guard CommandLine.arguments.count == 2 else {
  write("Usage: swift-chat MODEL\n", to: .standardError)
  exit(2)
}

do {
  let model = try await MLXQModel.load(CommandLine.arguments[1])
  write("\(model.info.format) on \(model.info.backend). Ctrl-D leaves.\n", to: .standardError)
  let session = ChatSession(model)
  while let line = readLine() {
    if line.isEmpty { continue }
    for try await text in session.streamResponse(to: line) { write(text) }
    write("\n")
    if let usage = session.usage {
      write("[\(Int(usage.generatedTokensPerSecond)) tokens/s]\n", to: .standardError)
    }
  }
} catch {
  write("Error: \(error.localizedDescription)\n", to: .standardError)
  exit(1)
}
