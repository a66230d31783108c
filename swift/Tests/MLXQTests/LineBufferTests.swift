import Foundation
import Testing

@testable import MLXQ

struct LineBufferTests {
  @Test func charactersSplitAcrossReadsStayWhole() throws {
    let texts = ["é東🙂", "\u{2028}й"]
    let bytes = Array(texts.map { #"{"event": "text", "text": "\#($0)"}"# + "\n" }.joined().utf8)
    for size in 1...bytes.count {
      var buffer = LineBuffer()
      var lines: [Data] = []
      for start in stride(from: 0, to: bytes.count, by: size) {
        lines += try buffer.lines(adding: bytes[start..<min(start + size, bytes.count)])
      }
      #expect(try lines.map { try Wire.Event(line: $0)?.text } == texts)
    }
  }

  @Test func aLineHasALimit() throws {
    var buffer = LineBuffer(limit: 4)
    #expect(try buffer.lines(adding: ArraySlice("abc\nabc".utf8)).count == 1)
    #expect(throws: MLXQError.self) { try buffer.lines(adding: ArraySlice("d".utf8)) }
  }
}
