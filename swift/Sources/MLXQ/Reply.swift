/// Reads one reply, and records it as it is read rather than as it arrives.
///
/// Unchecked, because like any stream it has one reader at a time.
final class Reply: @unchecked Sendable {
  private let turn: Int
  private var events: Connection.Events.Iterator
  private var usage: Usage?
  private let transcript: Locked<Transcript>
  // An app may keep the stream alone, and the engine must last as long.
  private let owner: ChatSession

  init(turn: Int, events: Connection.Events, transcript: Locked<Transcript>, owner: ChatSession) {
    self.turn = turn
    self.events = events.makeAsyncIterator()
    self.transcript = transcript
    self.owner = owner
  }

  /// The next text that is not empty, or nil at the end and on cancellation.
  func next() async throws -> String? {
    do {
      while let event = try await events.next(), !Task.isCancelled {
        try transcript.withLock { try $0.add(event, to: turn) }
        if event.event == "done" { usage = event.usage.map(Usage.init) }
        if event.event == "text", let text = event.text, !text.isEmpty { return text }
      }
      return nil
    } catch {
      transcript.withLock { $0.discard(turn) }
      throw error
    }
  }

  func whole() async throws -> (text: String, usage: Usage) {
    var answer = ""
    while let text = try await next() { answer += text }
    guard let usage else { throw CancellationError() }
    return (answer, usage)
  }
}
