/// The figures of a reply that came to its end.
public struct Usage: Equatable, Sendable {
  /// The conversation's length as the model saw it.
  public let promptTokens: Int
  /// How many of those did not have to be read again.
  public let cachedTokens: Int
  /// The reply's length, with its reasoning.
  public let generatedTokens: Int
  /// The rate for the prompt's tokens that were not cached.
  public let promptTokensPerSecond: Double
  /// The rate after the reply's first token.
  public let generatedTokensPerSecond: Double
  /// How many old turns were left out to make room for this one.
  public let droppedTurns: Int
  /// Whether the reply was cut off by `maxTokens` or by the context.
  public let isTruncated: Bool

  init(_ usage: Wire.Usage) {
    promptTokens = usage.promptTokens
    cachedTokens = usage.cachedTokens
    generatedTokens = usage.generationTokens
    promptTokensPerSecond = usage.promptTps
    generatedTokensPerSecond = usage.generationTps
    droppedTurns = usage.droppedTurns
    isTruncated = usage.finishReason == "length"
  }
}
