"""A dataset's documents as one tokenizer's tokens: written once, and mapped by every rank."""
