import Foundation
import Testing

@testable import MLXQ

/// The real engine on a quantized checkpoint, against `mlxq.Chat`.
@Suite(.serialized, .timeLimit(.minutes(5))) struct CheckpointTests {
  static let progress = Locked<[MLXQModel.LoadProgress]>([])
  static let shared = Task {
    try await load(Fixtures.shared.value.checkpoint) { step in
      progress.withLock { $0.append(step) }
    }
  }

  let model: MLXQModel
  let expected: Fixtures

  init() async throws {
    model = try await Self.shared.value
    expected = try await Fixtures.shared.value
  }

  func newSession() -> ChatSession {
    ChatSession(model, system: "Be brief.", options: SamplingOptions(maxTokens: 12))
  }

  @Test func loadingReportsProgressAndTheModel() {
    let fractions = Self.progress.withLock { $0.map(\.fraction) }
    #expect(fractions.first == 0 && fractions.last == 1 && fractions == fractions.sorted())
    #expect(model.info.format.lowercased() == "jq4")
    #expect(model.info.backend == "reference" && model.info.dtype == "float32")
    #expect(model.info.contextLength == 2048 && model.info.vocabularySize == 384)
  }

  @Test func greedyTextIsPythonsAndTheCacheIsKept() async throws {
    let session = newSession()
    let streamed = try await pieces(of: session.streamResponse(to: expected.questions[0]))
    #expect(streamed.count > 1 && streamed.joined() == expected.inTurn[0])
    let first = try #require(session.usage)
    #expect(first.generatedTokens == 12 && first.isTruncated && first.cachedTokens == 0)

    #expect(try await session.respond(to: expected.questions[1]) == expected.inTurn[1])
    #expect(try #require(session.usage).cachedTokens >= first.promptTokens)
    #expect(session.messages.map(\.role) == ["system", "user", "assistant", "user", "assistant"])
  }

  @Test func sampledTextIsPythons() async throws {
    let options = SamplingOptions(
      maxTokens: 12, temperature: 1.5, topP: 0.9, topK: 40, minP: 0.01, repetitionPenalty: 1.3,
      presencePenalty: 0.5, frequencyPenalty: 0.2, seed: 7)
    let text = try await newSession().respond(to: expected.questions[0], options: options)
    #expect(text == expected.sampled && text != expected.alone[0])
  }

  @Test func twoSessionsAtOnceKeepTheirOwnText() async throws {
    async let first = newSession().respond(to: expected.questions[0])
    async let second = newSession().respond(to: expected.questions[1])
    let texts = try await [first, second]
    #expect(texts == expected.alone && texts[0] != texts[1])
  }

  @Test func aReplyIsDecodedThroughASchema() async throws {
    struct Review: Decodable { let stars: Int }
    let schema = """
      {"type": "object", "required": ["stars"], "additionalProperties": false,
       "properties": {"stars": {"type": "integer", "minimum": 1, "maximum": 5}}}
      """
    let session = ChatSession(model)
    let review = try await session.respond(to: "Rate it.", as: Review.self, schema: schema)
    #expect((1...5).contains(review.stars))

    let mismatch = await failure {
      try await session.respond(to: "Hi", as: Int.self, schema: schema)
    }
    #expect(mismatch.hasPrefix("undecodableReply: The reply is not a Int"))
    let cut = await failure {
      try await session.respond(
        to: "Hi", as: Int.self, schema: #"{"const": 123456789}"#, options: .init(maxTokens: 1))
    }
    #expect(cut.hasPrefix("undecodableReply: The reply was cut off"))
  }

  @Test func aBadRequestLeavesNoTrace() async throws {
    let session = newSession()
    let failures = [
      await failure { try await session.respond(to: "") },
      await failure { try await session.respond(to: "Hi", options: .init(topP: 2)) },
      await failure { try await session.respond(to: "Hi", options: .init(temperature: .nan)) },
      await failure { try await session.respond(to: "Hi", as: Int.self, schema: "{") },
    ]
    #expect(failures.allSatisfy { $0.hasPrefix("invalidRequest") }, "\(failures)")
    #expect(try await session.respond(to: expected.questions[0]) == expected.alone[0])
  }
}
