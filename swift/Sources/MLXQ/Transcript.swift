/// A session's messages, and the turn that is being added to them.
struct Transcript {
  private(set) var openTurn: Int?
  private(set) var reasoning = ""
  private(set) var usage: Usage?
  private var earlier: [ChatSession.Message]
  private var question = ""
  private var answer: String?
  private var before: (reasoning: String, usage: Usage?) = ("", nil)

  init(_ messages: [ChatSession.Message]) { earlier = messages }

  var messages: [ChatSession.Message] {
    guard let answer else { return earlier }
    return earlier + [
      .init(role: "user", content: question), .init(role: "assistant", content: answer),
    ]
  }

  mutating func begin(_ turn: Int, question: String) {
    // An open turn with nothing read is not in `messages`, so the reply before it is the latest.
    let latest = openTurn != nil && answer == nil ? before : (reasoning: reasoning, usage: usage)
    self = Transcript(messages)
    before = latest
    self.question = question
    openTurn = turn
  }

  mutating func add(_ event: Wire.Event, to turn: Int) throws {
    guard turn == openTurn else {
      throw MLXQError.generationFailed(
        "The session went on before this reply was read to its end. "
          + "Use a ChatSession for each conversation.")
    }
    switch event.event {
    case "text":
      if answer == nil { answer = "" }
      answer?.append(event.text ?? "")
      reasoning += event.reasoning ?? ""
    case "done":
      guard let figures = event.usage else { throw Wire.unreadable("a reply without its usage") }
      answer = answer ?? ""
      usage = Usage(figures)
      openTurn = nil
    default:
      break
    }
  }

  mutating func discard(_ turn: Int) {
    guard turn == openTurn else { return }
    (reasoning, usage) = before
    answer = nil
    openTurn = nil
  }
}
