// The Swift half of swift_streaming.py: MODEL TOKENS, and then one timed reply for each line.

import Foundation
import MLXQ

struct Sample: Encodable {
  let text: String
  let tokens: Int
  let seconds: Double
}

let model = try await MLXQModel.load(CommandLine.arguments[1])
let options = SamplingOptions(maxTokens: Int(CommandLine.arguments[2]))
while let prompt = readLine() {
  let session = ChatSession(model, options: options)
  var text = ""
  let started = ContinuousClock.now
  for try await piece in session.streamResponse(to: prompt) { text += piece }
  let seconds = started.duration(to: .now) / .seconds(1)
  let sample = Sample(text: text, tokens: session.usage?.generatedTokens ?? 0, seconds: seconds)
  FileHandle.standardOutput.write(try JSONEncoder().encode(sample) + Data("\n".utf8))
}
