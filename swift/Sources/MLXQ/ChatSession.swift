import Foundation

/// A conversation that keeps its KV cache, so that each turn reads only what is new.
///
/// Any task may use it, and sessions on one model are batched together. A session writes one reply
/// at a time: a new turn ends the open reply, whose reader gets ``MLXQError/generationFailed(_:)``.
/// A stopped reply stays in ``messages`` as far as it was read. One that fails leaves no trace.
public final class ChatSession: Sendable {
  /// One side of a turn, or the system prompt.
  public struct Message: Codable, Hashable, Sendable {
    /// "system", "user" or "assistant".
    public var role: String
    public var content: String

    public init(role: String, content: String) {
      self.role = role
      self.content = content
    }
  }

  private let model: MLXQModel
  private let id: Int
  private let options: SamplingOptions
  private let contextLength: Int?
  private let thinking: Bool?
  private let transcript: Locked<Transcript>

  /// - Parameters:
  ///   - model: The session keeps it loaded.
  ///   - system: The system prompt, unless `history` has one.
  ///   - history: The ``messages`` of an earlier session, on this model or another.
  ///   - options: For each turn that gives none of its own.
  ///   - contextLength: A limit below the model's own. Near it, the oldest turns are left out.
  ///   - thinking: Turns reasoning on or off, if the chat template has that switch.
  public init(
    _ model: MLXQModel,
    system: String? = nil,
    history: [Message] = [],
    options: SamplingOptions = SamplingOptions(),
    contextLength: Int? = nil,
    thinking: Bool? = nil
  ) {
    self.model = model
    self.options = options
    self.contextLength = contextLength
    self.thinking = thinking
    id = model.connection.newID()
    let preamble = system.map { [Message(role: "system", content: $0)] } ?? []
    transcript = Locked(Transcript(history.first?.role == "system" ? history : preamble + history))
  }

  deinit { model.connection.post(.init(op: "close", id: model.connection.newID(), session: id)) }

  /// The whole conversation. It is kept in the app, so it outlives the engine.
  public var messages: [Message] { transcript.withLock { $0.messages } }

  /// The latest reply's reasoning, which is no part of its text.
  public var reasoning: String { transcript.withLock { $0.reasoning } }

  /// The latest reply's figures, once it has been read to its end.
  public var usage: Usage? { transcript.withLock { $0.usage } }

  /// Sends a message, and yields the answer as it is written.
  ///
  /// Generation stops, and the stream ends, when the task that reads it is cancelled. Letting go
  /// of the stream stops it too.
  public func streamResponse(
    to text: String, options: SamplingOptions? = nil
  ) -> AsyncThrowingStream<String, any Error> {
    do {
      let reply = try begin(text, options: options, schema: nil)
      return AsyncThrowingStream(unfolding: { try await reply.next() })
    } catch {
      return AsyncThrowingStream { $0.finish(throwing: error) }
    }
  }

  /// Sends a message, and returns the whole answer.
  ///
  /// - Throws: ``MLXQError``, or `CancellationError` once generation has been told to stop.
  public func respond(to text: String, options: SamplingOptions? = nil) async throws -> String {
    try Task.checkCancellation()
    return try await begin(text, options: options, schema: nil).whole().text
  }

  /// Sends a message, allows only an answer that follows a JSON schema, and decodes it.
  ///
  /// The model does not see the schema, so say in the message what you want.
  public func respond<Value: Decodable>(
    to text: String, as type: Value.Type, schema: String, options: SamplingOptions? = nil
  ) async throws -> Value {
    try Task.checkCancellation()
    let (json, usage) = try await begin(text, options: options, schema: schema).whole()
    // Checked first, because the start of a number decodes too.
    if usage.isTruncated {
      throw MLXQError.undecodableReply(
        text: json,
        reason: "The reply was cut off before its JSON was complete. Raise maxTokens, or bound "
          + "the schema's strings and arrays.")
    }
    do {
      return try JSONDecoder().decode(type, from: Data(json.utf8))
    } catch {
      throw MLXQError.undecodableReply(
        text: json, reason: "The reply is not a \(type): \(error). Make the schema match the type.")
    }
  }

  private func begin(_ text: String, options: SamplingOptions?, schema: String?) throws -> Reply {
    let connection = model.connection
    // Under the lock, so that turns reach the engine in the order in which they were begun.
    return try transcript.withLock { current in
      let request = Wire.Request(
        op: "reply", id: connection.newID(), session: id, text: text, messages: current.messages,
        contextLength: contextLength, thinking: thinking,
        options: Wire.Options(options ?? self.options), jsonSchema: schema)
      let events = try connection.send(request)
      if let open = current.openTurn { connection.post(.init(op: "cancel", id: open)) }
      current.begin(request.id, question: text)
      return Reply(turn: request.id, events: events, transcript: transcript, owner: self)
    }
  }
}
