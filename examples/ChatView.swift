// A small chat for a Mac app. NOT COMPILED by this project: SwiftUI does not exist on Linux.

import MLXQ
import SwiftUI

struct ChatView: View {
  /// A model's folder, or a hub id.
  let model: String

  @State private var session: ChatSession?
  @State private var messages: [ChatSession.Message] = []
  @State private var draft = ""
  @State private var progress = 0.0
  @State private var failure: String?
  @State private var reply: Task<Void, Never>?
  @State private var attempt = 0

  var body: some View {
    VStack {
      List(Array(messages.enumerated()), id: \.offset) { _, message in
        Text(message.content)
          .fontWeight(message.role == "user" ? .bold : .regular)
          .textSelection(.enabled)
      }
      if let failure {
        Text(failure).foregroundStyle(.red)
        Button("Load again") { attempt += 1 }
      } else if session == nil {
        ProgressView("Loading", value: progress)
      }
      HStack {
        TextField("Message", text: $draft).onSubmit { send() }
        Button("Stop") { reply?.cancel() }.disabled(reply == nil)
      }
      .disabled(session == nil)
    }
    .padding()
    .task(id: attempt) { await load() }
    .onDisappear { reply?.cancel() }
  }

  private func load() async {
    session = nil
    failure = nil
    do {
      let loaded = try await MLXQModel.load(model) { step in
        Task { @MainActor in progress = step.fraction }
      }
      session = ChatSession(loaded, history: messages, options: .init(temperature: 0.7))
    } catch {
      if !Task.isCancelled { failure = error.localizedDescription }
    }
  }

  private func send() {
    guard let session, reply == nil, !draft.isEmpty else { return }
    let question = draft
    draft = ""
    failure = nil
    reply = Task {
      do {
        for try await _ in session.streamResponse(to: question) { messages = session.messages }
      } catch {
        failure = error.localizedDescription
        draft = question
      }
      messages = session.messages
      reply = nil
    }
  }
}
