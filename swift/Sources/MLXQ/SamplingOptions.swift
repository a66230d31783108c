/// How a reply is written. The defaults take the likeliest token until the model stops.
public struct SamplingOptions: Equatable, Sendable {
  /// The most tokens in a reply, or nil for no limit.
  public var maxTokens: Int?
  /// 0 is greedy, and higher is more varied.
  public var temperature: Double
  /// Keeps the likeliest tokens whose probabilities add up to this.
  public var topP: Double
  /// Keeps this many of the likeliest tokens, or all for nil.
  public var topK: Int?
  /// Drops tokens less likely than this share of the likeliest.
  public var minP: Double
  /// Above 1, makes repeated tokens less likely.
  public var repetitionPenalty: Double
  /// Taken from the logit of a token that has appeared.
  public var presencePenalty: Double
  /// Taken from a token's logit for each time that it has appeared.
  public var frequencyPenalty: Double
  /// Makes sampling repeatable.
  public var seed: Int?
  /// Texts that end the reply, and are left out of it.
  public var stop: [String]

  public init(
    maxTokens: Int? = nil,
    temperature: Double = 0,
    topP: Double = 1,
    topK: Int? = nil,
    minP: Double = 0,
    repetitionPenalty: Double = 1,
    presencePenalty: Double = 0,
    frequencyPenalty: Double = 0,
    seed: Int? = nil,
    stop: [String] = []
  ) {
    self.maxTokens = maxTokens
    self.temperature = temperature
    self.topP = topP
    self.topK = topK
    self.minP = minP
    self.repetitionPenalty = repetitionPenalty
    self.presencePenalty = presencePenalty
    self.frequencyPenalty = frequencyPenalty
    self.seed = seed
    self.stop = stop
  }
}
