import Foundation

/// Gathers bytes into lines. A read may end anywhere, even inside a character.
struct LineBuffer {
  private let limit: Int
  private var partial = Data()

  init(limit: Int = Wire.largestMessage) { self.limit = limit }

  mutating func lines(adding bytes: ArraySlice<UInt8>) throws -> [Data] {
    var lines: [Data] = []
    let pieces = bytes.split(separator: UInt8(ascii: "\n"), omittingEmptySubsequences: false)
    for (index, piece) in pieces.enumerated() {
      if index > 0 {
        lines.append(partial)
        partial = Data()
      }
      guard partial.count + piece.count < limit else {
        throw MLXQError.protocolMismatch(
          "The engine sent a line of over \(limit) bytes. Check that the program is mlxq.")
      }
      partial.append(contentsOf: piece)
    }
    return lines
  }
}
